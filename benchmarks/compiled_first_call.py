"""The first `generate` of examples/compiled_llama from its wheels, beside torch.compile with cold and warm caches.

    python benchmarks/compiled_first_call.py [ARCH_TO_REPLAY ...]

Install the example's wheels first. The activated runs refuse any miss, start with empty caches, and have no compiler on
PATH and a home that cannot be written. Each run is a fresh process, and its clock starts once the model is on the GPU.
"""

import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/compiled_llama/generate.py"
TOLERANCE = 5e-3  # of the logits' norm: other tiles round fp16 sums differently
ACTIVATED = {"STRATA_KERNELS_ACTIVATE": "compiled-llama-kernels", "STRATA_KERNELS_ON_MISS": "error"}
BARE = {"PATH": "", "CC": "/none", "HOME": "/proc"}


def measure() -> None:
    import torch

    example = runpy.run_path(str(EXAMPLE))
    model, seconds = example["make_model"](), []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        tokens, logits = example["generate"](model)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    generated = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"]
    print(json.dumps({"seconds": seconds, "generated": generated, "tokens": tokens, "logits": logits.tolist()}))


def run(env: dict[str, str], folder: str) -> dict:
    folders = {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": f"{folder}/triton"}
    output = subprocess.check_output([sys.executable, __file__, "--measure"], env=os.environ | env | folders)
    return json.loads(output.splitlines()[-1])


def difference(ours: dict, peer: dict) -> float:
    """Over the steps that had the same tokens before them: a near tie may send two runs different ways."""
    import numpy as np

    same = [mine == theirs for mine, theirs in zip(ours["tokens"], peer["tokens"], strict=True)]
    mine, theirs = (np.array(each["logits"][: [*same, False].index(False) + 1]) for each in (ours, peer))
    return float(np.linalg.norm(mine - theirs) / np.linalg.norm(theirs))


def main(*replayed: str) -> None:
    ways = {"activated": {}, **{f"replayed {arch}": {"STRATA_KERNELS_AS": arch} for arch in replayed}}
    with tempfile.TemporaryDirectory() as folder:
        runs = {way: run({}, f"{folder}/torch") for way in ("torch, empty caches", "torch, warm caches")}
        runs |= {way: run(ACTIVATED | BARE | env, f"{folder}/{way}") for way, env in ways.items()}
        built = [path for way in ways for kind in ("*.so", "*.cubin") for path in Path(folder, way).rglob(kind)]
    assert not built, f"an activated run compiled {built[0]}"
    peer = runs["torch, empty caches"]
    print(f"{'':<22}{'first call':>12}{'third call':>12}  graphs generated  logits differ by  same tokens")
    for way, each in runs.items():
        first, _, steady = each["seconds"]
        agreement = f"{difference(each, peer):>18.1e}{each['tokens'] == peer['tokens']!s:>13}"
        print(f"{way:<22}{first:>10.2f} s{1000 * steady:>9.1f} ms{each['generated']:>18}{agreement}")
    sys.exit(not all(difference(each, peer) < TOLERANCE for each in runs.values()))


if __name__ == "__main__":
    measure() if sys.argv[1:] == ["--measure"] else main(*sys.argv[1:])
