"""Whole programs, recorded with no GPU, and the fake card beside the real one."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from strata_kernels.runtime.driver import device
from support.projects import PROGRAMS, Project, strata_build, unpack

pytestmark = pytest.mark.isolated
SCRIPTS = "engine_idioms.py", "compiled_idioms.py", "training_step.py"
ACTIVATED = """
import runpy, sys, strata_kernels
strata_kernels.activate("programs", "error")
sys.argv[:] = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def require_hopper():
    from strata_kernels.runtime.driver import native_archs

    if native_archs()[:1] != [90]:
        pytest.skip("needs an sm90 GPU")


def wheel_for(arch, tmp_path):
    """From STRATA_TEST_WHEELS, or recorded with no GPU and built here."""
    require_hopper()
    if not (folder := os.environ.get("STRATA_TEST_WHEELS")):
        project = Project(shutil.copytree(PROGRAMS, tmp_path / "programs"))
        for script in SCRIPTS:
            assert project.record("--arch", arch, run=[script]).status == 0
        assert project.record("--arch", arch, run=[SCRIPTS[1], "with_a_backward_pass"]).status == 0
        project.built(arch, "--all-configs")
        folder = project.dist
    return next(Path(folder).absolute().glob(f"programs_{arch}_*"))


@pytest.mark.parametrize("arch", ["sm90", "sm75", "sm61"])
@pytest.mark.parametrize("command", [*SCRIPTS, f"{SCRIPTS[1]} with_a_backward_pass"])
def test_results_are_right_with_no_compiler(tmp_path, arch, command):
    path = os.pathsep.join([str(unpack([wheel_for(arch, tmp_path)], tmp_path / "site")), *sys.path])
    env = {"PYTHONPATH": path, "PATH": "", "CC": "none", "STRATA_KERNELS_AS": arch}
    env |= {"TRITON_CACHE_DIR": str(tmp_path / "triton"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    arguments = [sys.executable, "-c", ACTIVATED, *command.split()]
    output = subprocess.check_output(arguments, env=os.environ | env, cwd=PROGRAMS, text=True)
    assert output.splitlines() == ["wrong: []", *(["graphs generated: 0"] if command != SCRIPTS[0] else [])]
    assert [*tmp_path.rglob("triton/**/*.*"), *tmp_path.rglob("inductor/**/*.cubin")] == []


def test_a_training_step_is_recorded_the_same_with_no_gpu(tmp_path):
    require_hopper()

    def recorded(*options):
        out = tmp_path / f"{len(options)}.jsonl"
        result = strata_build("record", *options, "--out", out, "--", sys.executable, PROGRAMS / SCRIPTS[2])
        assert result.status == 0, result.err
        # A graph's pickle holds how long it took to generate. Its name is its proof.
        return [json.loads(line) | {"data": ""} for line in out.read_text().splitlines()]

    assert recorded("--no-gpu", "--card", device(0).name) == recorded()


@pytest.mark.parametrize(("project", "warns"), [("programs", True), ("sample", False)])
def test_a_function_that_was_not_recorded_is_compiled_as_usual(tmp_path, sample_wheel, project, warns):
    wheels = [wheel_for("sm90", tmp_path), sample_wheel("sm90-cu13")]
    (script := tmp_path / "other.py").write_text(
        f"import strata_kernels, torch\nstrata_kernels.activate({project!r})\nx = torch.rand(64, 99).cuda()\n"
        "torch.testing.assert_close(torch.compile(lambda x: x.tanh().sum(1))(x), x.tanh().sum(1))"
    )
    env = {"PYTHONPATH": os.pathsep.join([str(unpack(wheels, tmp_path / "site")), *sys.path])}
    env["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "inductor")
    result = subprocess.run([sys.executable, script], env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert ("MissWarning" in result.stderr) == warns, result.stderr


def test_tune_times_the_configs_of_a_compiled_kernel(tmp_path):
    out = tmp_path / "tuning.json"
    workload = (sys.executable, PROGRAMS / SCRIPTS[1], "with_the_programs_own_kernel")
    result = strata_build("tune", "--wheel", wheel_for("sm90", tmp_path), "--out", out, "--", *workload)
    assert result.status == 0, result.err
    assert any("product" in row["kernel"] for row in json.loads(out.read_text())["winners"])


def test_verify_compares_inductors_kernels(tmp_path):
    wheel = wheel_for("sm75", tmp_path)
    result = strata_build("verify", "--wheel", wheel, "--", sys.executable, PROGRAMS / SCRIPTS[1])
    assert result.status == 0, result.out + result.err
    assert all(name in result.out for name in ("product", "triton_poi_fused")), result.out


def test_the_matrix_has_this_cards_figures():
    require_hopper()
    import torch

    from strata_kernels.interop.card_figures import torch_properties
    from strata_matrix.cards import CARDS

    if device(0).name not in {card.name for card in CARDS}:
        pytest.skip("the matrix lacks this card")
    real = torch.cuda.get_device_properties(0)
    figures = torch_properties(device(0))
    assert figures.pop("total_memory") == pytest.approx(real.total_memory, rel=0.01)  # the driver keeps some
    assert figures == {name: getattr(real, name, value) for name, value in figures.items()}


def test_attention_gets_the_kernel_that_torch_would_choose():
    require_hopper()
    import torch

    from strata_kernels.interop.attention_choice import choose_kernel

    names = ["math", "flash", "efficient", "cudnn"]
    differing = []
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    either = (False, True)
    for case in itertools.product(dtypes, (20, 64, 128, 256, 320), (1, 24), (1, 24), (2, 4), either, either):
        dtype, width, queries, keys, heads, has_mask, is_causal = case
        query, key = (torch.ones(1, *size, width, dtype=dtype).cuda() for size in ((4, queries), (heads, keys)))
        mask = torch.ones(1, 1, queries, keys, dtype=dtype).cuda() if has_mask and not is_causal else None
        theirs = names[torch._fused_sdp_choice(query, key, key, mask, 0.0, is_causal, enable_gqa=heads == 2)]
        if (ours := choose_kernel(90, query, key, key, mask, 0.0, is_causal, heads == 2)) != theirs:
            differing.append((*case, ours, theirs))
    assert not differing, f"{len(differing)} differ: {differing}"
