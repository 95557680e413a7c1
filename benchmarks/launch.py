"""Host time for one launch of five arguments, and how start-up and launches scale with a cache's size.

It needs the timed-kernels wheel, as start_up.py does: python benchmarks/launch.py
"""

import ctypes
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

BATCH = 200
ROUNDS = 60  # a batch is short enough never to fill the GPU's queue
SIZES = (50, 5000)
BARE = "cuLaunchKernel in a C loop"


def microseconds(ways: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Each way launches one batch. They take turns, so that drift in the clock falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, batch in ways.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            batch()
            times[name].append((time.perf_counter() - start) * 1e6 / BATCH)
    return {name: statistics.median(values) for name, values in times.items()}


def batch_of(kernel, x, tag: int | None = None) -> Callable[[], None]:
    """The calls are written out as programs write them, since `**constants` would add its own cost."""

    def with_tag() -> None:
        for _ in range(BATCH):
            kernel[(1,)](x, x, x, 256, 1.0, TAG=tag)

    def autotuned() -> None:
        for _ in range(BATCH):
            kernel[(1,)](x, x, x, 256, 1.0)

    return autotuned if tag is None else with_tag


def compare_launches() -> None:
    import triton
    from timed_kernels import add

    import strata_kernels
    from strata_kernels.runtime.loading import load_function

    x = torch.randn(256, device="cuda")
    cache = strata_kernels.load("timed-kernels")
    function = load_function(cache.selection(), cache.kernel("add").select(x, x, x, 256, 1.0))[1]
    pointers = list(map(ctypes.c_void_p, (function, *[x.data_ptr()] * 3)))
    assert cache.library("bare").launch_bare(*pointers, 256, 1) == 0

    def looked_up_each_time() -> None:
        for _ in range(BATCH):
            cache.kernel("add")[(1,)](x, x, x, 256, 1.0, TAG=0)

    tuned = triton.autotune([triton.Config({"TAG": 0}, num_warps=warps) for warps in (4, 8)], key=["n"])(add)
    jit = {"Triton": batch_of(add, x, 0), "Triton, autotuned": batch_of(tuned, x)}
    bare = {BARE: lambda: cache.library("bare").launch_bare(*pointers, 256, BATCH)}
    times = microseconds(jit | bare | {"cache.kernel(...)": looked_up_each_time})
    strata_kernels.activate("timed-kernels", on_miss="compile")
    # The wheel has no such TAG.
    unheld = triton.autotune([triton.Config({"TAG": -2}, num_warps=warps) for warps in (4, 8)], key=["n"])(add)
    live = {"live": batch_of(add, x, -1), "live, autotuned": batch_of(unheld, x)}
    activated = microseconds(bare | {name.replace("Triton", "activated"): batch for name, batch in jit.items()} | live)
    # The two runs cannot take turns, so the bare launch in each shows how far the machine's speed drifted between them.
    drift = activated.pop(BARE) / times[BARE]
    for name, value in (times | activated).items():
        peer = times["Triton, autotuned" if "autotuned" in name else "Triton"]
        print(f"{name:<28}{value:>7.2f} us {value / peer:>6.2f}x Triton {value / times[BARE]:>6.2f}x bare")
    print(f"During the activated launches, a bare one took {drift:.2f} times as long as before.")


def write_cache(site: Path, size: int) -> None:
    """A real cell's rows and images, repeated under other values of a constant that changes no code."""
    import strata_kernels
    from strata_kernels.format.manifest import FILE_NAME
    from strata_kernels.format.manifest_writer import write_manifest

    real = strata_kernels.load("timed-kernels").selection().manifest
    folder = site / "strata_caches/sized" / real.cell.name
    (folder / "images").mkdir(parents=True)
    (model,) = real.variants("add")
    variants = [model._replace(constants={"TAG": tag}, cubin=f"images/{tag}.cubin") for tag in range(size)]
    for variant in variants:
        shutil.copyfile(Path(real.folder, model.cubin), folder / variant.cubin)
    kernels = real.kernels_of("timed_kernels:add")
    (folder / FILE_NAME).write_bytes(write_manifest("sized", "1.0", real.cell, real.toolchain, [*kernels, *variants]))


def measure_sized(site: str) -> None:
    import triton  # noqa: F401  (a program that has kernels imports it either way)

    sys.path.insert(0, site)
    x = torch.randn(256, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    import strata_kernels

    strata_kernels.activate("sized", on_miss="error")
    from timed_kernels import add

    add[(1,)](x, x, x, 256, 1.0, TAG=37)
    torch.cuda.synchronize()
    print(1000 * (time.perf_counter() - start), *microseconds({"": batch_of(add, x, 37)}).values())


def compare_sizes() -> None:
    for size in SIZES:
        with tempfile.TemporaryDirectory() as site:
            write_cache(Path(site), size)
            runs = [subprocess.check_output([sys.executable, __file__, site]).split() for _ in range(3)]
        start_up, launch = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
        print(f"{size:>5} variants: activation to the first result {start_up:.1f} ms, a launch {launch:.2f} us")


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).with_name("kernels")))
    if sys.argv[1:]:
        measure_sized(sys.argv[1])
    else:
        compare_launches()
        compare_sizes()
