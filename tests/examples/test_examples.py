"""Other projects' unmodified kernels: recorded, built, and served to the current Triton against the stand-in driver."""

import functools
import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import strata_kernels
from strata_kernels.interop.device_queries import answer_as
from strata_kernels.interop.fake_gpu.machine import fake_cuda
from strata_kernels.runtime.discovery import find_installed
from strata_kernels.runtime.driver import Device
from strata_matrix import arch_for
from support.differential import compare_with_plain_triton
from support.projects import Project, strata_build, unpack

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPTS = {"liger": EXAMPLES / "liger/train.py", "fla": EXAMPLES / "fla/delta_rule.py"}
each_example = pytest.mark.parametrize("example", SCRIPTS)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    @functools.cache
    def build(example):
        folder = Path(os.environ.get("STRATA_TEST_WHEELS") or tmp_path_factory.mktemp("dist"))
        if not any(folder.glob(f"{example}_*")):
            result = strata_build("wheel", EXAMPLES / example, "--arch", "all", "--cuda", 13, "--out", folder)
            assert result.status == 0, result.err
        return str(unpack(folder.glob(f"{example}_*"), tmp_path_factory.mktemp("site")))

    return build


@pytest.fixture
def installed(site, example, monkeypatch):
    monkeypatch.syspath_prepend(site(example))


@each_example
def test_the_committed_recording_is_what_the_workload_launches(example, tmp_path):
    options = ["--no-gpu", "--arch", "sm75,sm90", "--out", tmp_path / "fresh"]
    assert strata_build("record", *options, "--", sys.executable, SCRIPTS[example]).status == 0
    assert (tmp_path / "fresh").read_text() == (EXAMPLES / example / "launches.jsonl").read_text()


@pytest.mark.isolated
@each_example
@pytest.mark.parametrize("number", [75, 90])
def test_every_launch_is_a_hit_with_plain_tritons_ptx(installed, machine, tmp_path, example, number):
    import torch

    machine.start(number)
    fake_cuda(torch)
    answer_as(Device.typical(arch_for(number)))
    compared = compare_with_plain_triton(
        lambda: strata_kernels.activate(f"{example}-example-kernels", on_miss="error"),
        lambda: runpy.run_path(str(SCRIPTS[example]))["make_step"]()(),
        tmp_path,
        general=True,
    )
    variants = strata_kernels.load(f"{example}-example-kernels").selection().manifest.variants()
    assert {call.name for call in machine.calls("launch")} == {variant.entry for variant in variants}
    assert [variant.label for variant in variants if not variant.lowerings and variant not in compared] == []
    print(f"{example} on sm{number}: {len(compared)} of {len(variants)} variants compared", flush=True)


@each_example
def test_the_identity_covers_every_kernel(installed, example):
    variants = [
        variant for each in find_installed(f"{example}-example-kernels").manifests for variant in each.variants()
    ]
    assert {variant.kernel: variant.checked for variant in variants if variant.checked} == {}


@pytest.mark.parametrize("example", ["fla"])
def test_flas_matrix_kernels_use_turings_tensor_cores(installed):
    (turing,) = (each for each in find_installed("fla-example-kernels").manifests if each.cell.arch.number == 75)
    without = {variant.entry for variant in turing.variants() if not variant.tensor_cores}
    assert all("cumsum" in name for name in without)
    assert len({variant.entry for variant in turing.variants()} - without) >= 6


COUNTING = """
import runpy, sys, strata_kernels, triton
layers = runpy.run_path(sys.argv[1])
served, run = [], triton.JITFunction.run

def counting(kernel, *args, **kwargs):
    try:
        run(kernel, *args, **kwargs)
        served.append(True)
    except strata_kernels.MissError:
        served.append(False)

triton.JITFunction.run = counting
for arguments in layers["steps"](layers["OTHERS"]):
    layers["step"](*arguments)
print(sum(served), len(served))
"""


def test_widened_liger_wheels_serve_most_launches_of_other_models(tmp_path, machine):
    project = Project(shutil.copytree(EXAMPLES / "liger_widened", tmp_path / "liger"))
    assert project.record("--check", "--arch", "sm75", run=["layers.py"]).status == 0
    manifest = project.built("sm75")
    (tmp_path / "counting.py").write_text(COUNTING)
    result = machine.serve(manifest, tmp_path / "counting.py", project.folder / "layers.py")
    assert result.returncode == 0, result.stderr
    served, launches = map(int, result.stdout.split())
    print(f"{served} of {launches} launches are served")
    assert served == len(machine.calls("launch"))
    assert served >= 0.7 * launches
    assert next(project.dist.glob("*_sm75_*")).stat().st_size < 5e6  # an arch has two cells

    models = "qwen2.5-0.5b", "qwen2.5-7b", "tinyllama", "llama-2-7b"
    assert project.record("--arch", "sm75", "--replace", run=["layers.py", *models]).status == 0
    report = strata_build("report", project.dist, "--recording", project.folder / "launches.jsonl", "--json")
    (coverage,) = json.loads(report.out)["coverage"]
    missed = coverage["launches"] - coverage["served"]
    assert sum(each["misses"] for each in coverage["causes"] if each["cause"] == "n_cols") == missed


def test_the_compiled_llama_is_served_with_no_code_generation(tmp_path, machine):
    project = Project(shutil.copytree(EXAMPLES / "compiled_llama", tmp_path / "llama"))
    assert project.record("--arch", "sm75", "--replace", run=["generate.py"]).status == 0
    manifest = project.built("sm75")
    result = machine.serve(manifest, project.folder / "generate.py")
    assert result.returncode == 0, result.stderr
    assert {call.name for call in machine.calls("launch")} == {variant.entry for variant in manifest.variants()}
    assert not (machine.caches / "inductor/fxgraph").exists()  # where a graph that was generated would go
