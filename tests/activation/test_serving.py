"""Unchanged launches, under the current Triton, against the stand-in driver."""

import importlib
import json
import os
import shutil
import struct
import sys
import threading
from pathlib import Path

import pytest
import torch

import strata_kernels
from strata_build.project.recordings import read_recording
from strata_kernels import MissError, MissWarning, StrataError
from strata_kernels.activation import serving
from strata_kernels.interop.device_queries import answer_as
from strata_kernels.interop.fake_gpu.machine import fake_cuda
from strata_kernels.runtime.discovery import Installed
from strata_kernels.runtime.driver import Device
from strata_matrix import arch_for
from support.projects import Project

pytestmark = pytest.mark.isolated


@pytest.fixture
def copy(recorded, tmp_path):
    return Project(
        shutil.copytree(recorded.folder, tmp_path / "engine", ignore=shutil.ignore_patterns("site*", "dist"))
    )


@pytest.fixture
def start(recorded, copy, machine, tmp_path):
    def start(arch="sm75", manifest=None, gpu=None, on_miss="error", **options):
        sys.path[:0] = [str(copy.folder), str(Path((manifest or recorded.manifests[arch]).folder).parents[2])]
        os.environ.update(PATH="", CC="none", TRITON_CACHE_DIR=str(tmp_path / "triton"))
        sys.dont_write_bytecode = True
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork
        machine.start(gpu or int(arch[2:]))
        fake_cuda(torch)
        if not gpu:
            answer_as(Device.typical(arch_for(int(arch[2:]))))  # in place of a torch that sees the card
        strata_kernels.activate("engine-kernels", on_miss, **options)
        return importlib.import_module("engine")

    return start


@pytest.mark.parametrize("arch", ["sm75", "sm90"])
def test_the_whole_workload_is_served_with_no_compiler_and_no_writes(start, machine, tmp_path, arch):
    engine = start(arch)
    importlib.import_module("workload")
    assert [call.name for call in machine.calls("launch")] == ["accumulate", "apply", "double_tiles", "which_arch"]
    assert machine.calls("launch")[0].grid == [(1 << 20) // 32, 1, 1]
    assert not (tmp_path / "triton").exists()
    engine.HOOKED.clear()
    engine.run_accumulate(torch.ones(1 << 20))
    assert engine.HOOKED == [32]
    assert engine.accumulate.fn.best_config.kwargs == {"BLOCK": 32}


def test_a_replay_answers_device_queries_as_the_recording_did(start, machine):
    os.environ["STRATA_KERNELS_AS"] = "sm75"
    start("sm75", gpu=90).run_which_arch()
    assert [(call.target, call.ptx) for call in machine.calls("load")] == [(75, 1)]
    assert torch.cuda.get_device_capability() == (7, 5)
    assert torch.cuda.get_device_name() == "Tesla T4"


def test_clock_rates_are_the_drivers_and_need_no_compiler(start):
    properties = start(gpu=75).triton.runtime.driver.active.utils.get_device_properties(0)
    assert properties["max_shared_mem"] == 65536
    assert properties["mem_bus_width"] == 256


def test_other_sizes_and_a_misaligned_view_get_the_general_variant(start, machine):
    engine = start()
    x = torch.ones(64)
    chosen = []
    load = serving.make_launcher
    serving.make_launcher = lambda selection, variant: chosen.append(variant.general) or load(selection, variant)
    thread = threading.Thread(target=engine.run_accumulate, args=(x[:16],))
    thread.start(), thread.join()
    for view in (x[:15], x[:1], x[1:17]):
        engine.run_accumulate(view)
    assert chosen == [False, True, True, True]
    assert machine.last.parameters[2] == struct.pack("<i", 16).hex()


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        (lambda engine: engine.run_apply(torch.ones(32)), r"SHAPE is \(32\), and it was built with \(16\)"),
        (lambda engine: engine.run_apply(torch.ones(16), engine.amplify), "FUNCTION is engine:amplify"),
        (lambda engine: engine.run_apply(torch.ones(16), count=2**31), "count is 2147483648, and it was built for i32"),
        (lambda engine: engine.run_apply(torch.ones(16), count=True), "count is True"),
        (lambda engine: engine.run_accumulate(torch.ones(16).half()), r"nearest is accumulate.*x is a tensor of fp16"),
        (lambda engine: engine.which_arch[(1,)](torch.ones(2).int(), 40, num_warps=8), "num_warps is 8"),
        (lambda engine: engine.which_arch[(1,)](torch.ones(2).int(), 40, ptx_options="-O1"), "ptx_options is -O1"),
        (lambda engine: engine.negate[(1,)](2), "engine:negate is not in engine-kernels"),
    ],
)
def test_a_miss_names_what_differs(start, machine, launch, words):
    with pytest.raises(MissError, match=words):
        launch(start())
    assert not machine.calls("launch")


def test_a_moved_and_commented_kernel_is_still_a_hit(start, copy, machine):
    copy.edit("engine.py", "GAIN = ", "\n\n# Further down.\nGAIN = ")
    copy.edit("engine.py", "return x * GAIN", '"""Louder."""\n    # by this much\n    return x * GAIN')
    start().run_accumulate(torch.ones(16))
    assert machine.last.name == "accumulate"


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("engine.py", "value += tl.load", "value -= tl.load"),
        ("engine.py", "x * GAIN", "x / GAIN"),
        ("engine.py", "constexpr(2.0)", "constexpr(3.0)"),
        ("engine_settings.py", "0.5", "0.25"),
    ],
)
def test_an_edited_kernel_never_gets_the_stale_image(start, copy, machine, file, old, new):
    copy.edit(file, old, new)
    with pytest.raises(MissError, match="The source of engine:accumulate differs"):
        start().run_accumulate(torch.ones(16))
    assert not machine.calls("load")


def test_an_edit_to_a_passed_function_or_to_a_global_after_the_first_launch(start, copy):
    copy.edit("engine.py", "return -x", "return x")
    engine = start()
    with pytest.raises(MissError, match="source of engine:apply differs"):
        engine.run_apply(torch.ones(16))
    engine.run_accumulate(torch.ones(16))
    engine.engine_settings.BIAS = engine.tl.constexpr(9.0)
    with pytest.raises(MissError, match="source of engine:accumulate differs"):
        engine.run_accumulate(torch.ones(16))


@pytest.mark.parametrize("on_miss", ["warn", "compile"])
def test_a_miss_goes_to_a_launch_path_that_replaced_tritons_and_into_a_recording(start, copy, recwarn, on_miss):
    import triton

    compiled = []
    triton.JITFunction.run = lambda kernel, *args, **kwargs: compiled.append(kwargs["SHAPE"])
    recording = copy.folder / "launches.jsonl"
    recording.write_text(recording.read_text().rstrip())
    before = read_recording([recording]).launches
    engine = start(on_miss=on_miss, record_misses=recording)
    for size in (32, 32, 16):
        engine.run_apply(torch.ones(size))
    assert compiled == [(32,), (32,)]
    assert sum(warning.category is MissWarning for warning in recwarn) == (on_miss == "warn")
    (added,) = (
        each for each in read_recording([recording]).launches if each.merge_key not in {old.merge_key for old in before}
    )
    assert added.constants["SHAPE"] == [32]
    assert added.archs == {"sm75"}


def test_the_tuned_config_is_built_and_chosen(start, copy, machine):
    (launch, *_) = read_recording([copy.folder / "launches.jsonl"]).launches
    about = {"kernel": launch.function, "constants": launch.constants, "signature": launch.signature, "key": launch.key}
    winner = about | {"arch": "sm75", "config": launch.configs[1].values, "gpu": "Tesla T4", "microseconds": 9.5}
    copy.write(tuning_json=json.dumps({"format": 1, "winners": [winner]}))
    copy.edit("strata.toml", "launches =", 'tuning = ["tuning.json"]\nlaunches =')
    assert {variant.config["BLOCK"] for variant in copy.built("sm75").variants(launch.function)} == {1024}
    assert {variant.config["BLOCK"] for variant in copy.built("sm90").variants(launch.function)} == {32}
    start(manifest=copy.built("sm75", "--all-configs")).run_accumulate(torch.ones(1 << 20))
    assert machine.last.grid == [1024, 1, 1]


def test_wrong_arguments():
    with pytest.raises(StrataError, match="Choose one of: compile, warn, error"):
        strata_kernels.activate("engine-kernels", on_miss="raise")
    with pytest.raises(StrataError, match="No wheel of absent is installed"):
        strata_kernels.activate("absent", on_miss="error")


def test_the_triton_under_test_is_the_one_that_the_session_asked_for(start):
    assert start().triton.__version__.startswith(os.environ.get("STRATA_EXPECT_TRITON", "3.7"))


def test_hooks_run_once_for_a_hit_and_are_left_to_triton_on_a_miss(start):
    import triton

    seen = []
    triton.JITFunction.run = lambda kernel, *args, **kwargs: seen.append(("triton", len(kernel.pre_run_hooks)))
    engine = start(on_miss="compile")
    engine.apply.add_pre_run_hook(lambda *args, **kwargs: seen.append("hook"))
    for size in (16, 32):
        engine.run_apply(torch.ones(size))
    assert seen == ["hook", ("triton", 1)]


def test_deactivating_gives_launches_back_to_triton_and_activating_again_works(start, machine):
    import triton

    compiled = []
    triton.JITFunction.run = lambda kernel, *args, **kwargs: compiled.append(kernel.__name__)
    engine = start()
    for step in (strata_kernels.deactivate, lambda: strata_kernels.activate("engine-kernels", "error"), lambda: None):
        engine.run_apply(torch.ones(16))
        step()
    assert compiled == ["apply"]
    assert len(machine.calls("launch")) == 2


def test_a_tuner_is_shown_each_config_and_can_launch_it(start, copy, machine):
    manifest = copy.built("sm75", "--all-configs")

    def on_choice(selection, key, trials, arguments):
        assert selection.cell.name == "sm75-cu12"
        assert key == {"n": 2048}
        for trial in trials:
            trial.launch()

    only = Installed(manifest.project, (manifest,), {}, None)
    strata_kernels.provide(strata_kernels.Cache("engine-kernels", installed=only, on_choice=on_choice))
    start().run_accumulate(torch.ones(2048))
    assert [call.grid[0] for call in machine.calls("launch")] == [64, 2, 64]
