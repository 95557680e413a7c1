"""What `tune` does before and after the timing, which tests/gpu covers."""

import json
import os
import sys

import pytest

from strata_kernels import Cache
from strata_kernels.runtime.discovery import Installed
from support.projects import strata_build
from support.sources import COPY, COPY_TOML, PRODUCT, product_toml
from support.standin import Tensor

pytestmark = pytest.mark.isolated
# A workload that reports times as the tuner inside it would.
REPORTING = """
import json
from strata_kernels import load
variants = load("demo").installed.manifests[0].variants()
about = {"kernel": "copy", "constants": variants[0].constants, "signature": variants[0].signature}
about |= {"key": {}, "gpu": "T4"}
with open(load("demo").on_choice.file, "a") as file:
    for times in ([1, 2], [9, 4]):
        print(json.dumps(about | {"times": [[v.config, "", t] for v, t in zip(variants, times)]}), file=file)
"""


def tune(project, program=REPORTING):
    out = project.folder / "tuning.json"
    return strata_build("tune", "--project", project.folder, "--out", out, "--", sys.executable, "-c", program), out


def test_every_config_is_built_and_the_least_total_time_wins_the_next_build(project, machine):
    project.write(COPY_TOML + "configs = [{ num_warps = 1 }, { num_warps = 2 }]", kernels_py=COPY)
    machine.start(75)
    result, out = tune(project)
    assert result.status == 0, result.err
    (winner,) = json.loads(out.read_text())["winners"]
    assert winner["arch"] == "sm75"
    assert winner["config"] == {"num_warps": 2}
    assert winner["microseconds"] == 3

    project.edit("strata.toml", "[cache]", '[cache]\ntuning = ["tuning.json"]')
    (variant,) = project.built("sm75").variants()
    assert variant.threads == 64
    assert len(variant.tuned_for) == 1
    assert project.built("sm80").variants()[0].threads == 32

    kept = out.read_text()
    assert "No launch had two configs" in tune(project, "pass")[0].err
    assert out.read_text() == kept
    project.edit("strata.toml", "num_warps = 2", "num_warps = 4")
    project.built("sm75")
    assert "no longer listed. Tune again" in project.warnings


def test_only_native_timings_count(project, machine, monkeypatch):
    project.write(COPY_TOML, kernels_py=COPY)
    machine.start()
    assert "Tuning needs a GPU" in tune(project)[0].err
    monkeypatch.setenv("STRATA_KERNELS_AS", "sm75")
    assert "Only native timings count" in tune(project)[0].err


def test_a_tuner_is_shown_a_declared_kernels_configs(project, machine):
    manifest = project.write(COPY_TOML + "configs = [{ num_warps = 1 }, { num_warps = 2 }]", kernels_py=COPY).built(
        "sm75", "--all-configs"
    )
    machine.start(75)
    only = Installed("demo", (manifest,), {}, None)
    cache = Cache("demo", installed=only, on_choice=lambda selection, key, trials, values: trials[1].launch())
    cache.kernel("copy")[(1,)](Tensor("float16"), Tensor("float16"), 5)
    assert [call.threads for call in machine.calls("launch")] == [64, 32]


def test_a_lowering_that_the_card_is_faster_without_is_left_out_of_the_next_build(project, machine):
    project.write(product_toml("{ M = 32, K = 32 }"), kernels_py=PRODUCT)
    machine.start(75)
    program = """
from strata_build.workloads import tuner
from strata_kernels import load
from support.standin import Machine, Tensor
import sys, torch, types
Machine(*sys.argv[1:]).start(75)
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.device = lambda ordinal: torch.no_grad()
times = iter([3.0, 2.0, 9.0])
tuner.Stopwatch = lambda: types.SimpleNamespace(microseconds=lambda launch, restore: next(times))
load("demo").kernel("product")[(1,)](Tensor("float16"), Tensor("float16"), Tensor(), 5)
"""
    out = project.folder / "tuning.json"
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = sys.executable, "-c", program, machine.library, machine.log
    result = strata_build("tune", "--project", project.folder, "--out", out, "--", *command)
    assert "without prefetch (2.0 µs)" in result.out, result.err
    assert json.loads(out.read_text())["format"] == 2

    project.edit("strata.toml", "[cache]", '[cache]\ntuning = ["tuning.json"]')
    (variant,) = project.built("sm75").variants()
    assert [each.name for each in variant.lowerings] == ["turing-products", "without-prefetch"]
