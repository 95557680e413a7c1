"""Programs that need real results, with no GPU: recorded, and then served from their wheels on the simulator."""

import json
import sys

import pytest

from support.projects import strata_build

RECORDED = 'archs = "sm75"\ncuda = 12\nlaunches = ["launches.jsonl"]\n'
SCALE = """
from triton.language.extra import libdevice

@triton.jit
def scale(x, BLOCK: tl.constexpr, BATCH: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x + at, libdevice.cbrt(tl.load(x + at).to(tl.float32)))
"""
LAUNCH = """
import kernels, torch
def root(dtype, block, batch):
    kernels.scale[(1,)](x := torch.full((block,), 4096, dtype=dtype, device="cuda"), block, batch)
    assert x.unique().tolist() == [16]
    return int(x[0])
"""
COMPILED = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.LayerNorm(96), torch.nn.GELU(), torch.nn.Softmax(-1)).cuda()
x = torch.randn(8, 96).cuda()
convolve = torch.nn.Sequential(torch.nn.Conv2d(4, 8, 3), torch.nn.GroupNorm(2, 8)).cuda()
image = torch.randn(2, 4, 9, 9).cuda()
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model)(x), model(x))
    torch.testing.assert_close(torch.compile(convolve)(image), convolve(image))
"""


def simulate(project, *run):
    result = strata_build("simulate", "--project", project.folder, "--json", "--", sys.executable, *run)
    assert result.status == 0, result.err
    return json.loads(result.out)["runs"][0]


@pytest.mark.parametrize("arch", ["sm60", "sm90"])
def test_a_recording_follows_what_libdevice_computes(project, arch):
    project.write(RECORDED, kernels_py=SCALE)
    program = LAUNCH + "root(torch.float, root(torch.float, 64, 1), 1)"
    assert project.record("--arch", arch, "--interpret", run=["-c", program]).status == 0
    assert {row["constants"]["BLOCK"] for row in project.rows()} == {64, 16}


def test_widened_variants_and_unread_constants_give_right_results(project, monkeypatch):
    widened = '[[widen]]\nfunction = "kernels:scale"\nconstants = { BLOCK = [256] }\ntypes = { fp16 = "bf16" }'
    monkeypatch.chdir(project.write(RECORDED + widened, kernels_py=SCALE).folder)
    assert project.record("--arch", "sm75", "--interpret", run=["-c", LAUNCH + "root(torch.half, 64, 1)"]).status == 0
    run = simulate(project, "-c", LAUNCH + "root(torch.bfloat16, 256, 7); root(torch.half, 64, 9)")
    assert run["launches"] == {"scale": 2}
    assert run["misses"] == []


@pytest.mark.slow
def test_a_compiled_model_gives_eagers_results(project, monkeypatch):
    monkeypatch.chdir(project.write(RECORDED, model_py=COMPILED).folder)
    assert project.record("--arch", "sm75", "--interpret", run=["model.py"]).status == 0
    run = simulate(project, "model.py")
    assert {name[:7] for name in run["launches"]} == {"triton_"}
    assert run["misses"] == []


@pytest.mark.slow
def test_so_does_one_that_is_compiled_live(project, monkeypatch):
    monkeypatch.chdir(project.write(model_py=COMPILED).folder)
    result = strata_build("simulate", "--", sys.executable, "model.py")
    assert result.status == 0, result.err
