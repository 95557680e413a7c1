"""The card chooses. Here a config's time is a function of the launch that the stand-in driver saw."""

import json
import os
import sys

import pytest
import triton

from strata_kernels.cli import main
from support.live_program import run_program
from support.projects import Project
from support.standin import Tensor

HALF = Tensor("float16")
# Its time is least for 8 warps, and without prefetching.
TUNED = """
from strata_kernels.live import trials

logging.getLogger("strata_kernels.live.compiling").setLevel("INFO")  # its threads would write between our lines

def measure(self, built):
    print("timed")
    return 100 / built.image.variant.threads * {"": 1, "prefetch": 0.5, "tensor-cores": 9}[built.without]

trials.Trials._measure = measure
configs = [triton.Config({"K": 32}, num_warps=warps) for warps in (2, 8, 4)]
tuned = triton.autotune(configs, key=["depth"], do_bench=print)(product)
for _ in range(3):
    handle = tuned[(1,)](Tensor("float16"), Tensor("float16"), Tensor(), 5, M=32)
print(tuned.best_config.num_warps, handle.hash)
"""


def autotuned(kernel, configs, time, machine, key=("depth",), **options):
    def do_bench(launch, quantiles):
        launch()
        return [time(machine.last)] * 3

    return triton.autotune([triton.Config(*each) for each in configs], list(key), do_bench=do_bench, **options)(kernel)


@pytest.mark.isolated
def test_the_fastest_config_wins_for_each_key_with_tritons_hooks_around_each_run(start, machine):
    kernels = start(86)
    calls = []
    hooks = {
        "pre_hook": lambda given, reset_only=False: calls.append("reset" if reset_only else "before"),
        "post_hook": lambda given, exception: calls.append("after"),
    }
    wanted = [4]
    configs = [({"BLOCK": block},) for block in (64, 256, 1024)]
    tuned = autotuned(kernels.bump, configs, lambda launch: 1 + abs(launch.grid[0] - wanted[0]), machine, "n", **hooks)
    for n, wanted[0], block in [(1024, 4, 256), (2048, 32, 64), (1024, 1, 256)]:
        tuned[lambda meta: (meta["n"] // meta["BLOCK"],)](Tensor(), n)
        assert tuned.best_config.kwargs == {"BLOCK": block}
        assert machine.last.grid == [n // block, 1, 1]
    assert calls == (["before", "after"] * 3 + ["reset"]) * 2
    assert len(tuned.configs_timings) == 3


def test_the_winner_is_kept_with_its_lowering_switched_off(machine, folder):
    first = run_program(machine, folder, TUNED).splitlines()
    assert first.count("timed") == 5
    assert first[-1].startswith("8 ")
    assert run_program(machine, folder, TUNED).splitlines() == first[-1:]
    assert len({launch.image for launch in machine.calls("launch")[-3:]}) == 1
    program = "print(product[(1,)](Tensor('float16'), Tensor('float16'), Tensor(), 5, 32, 32, num_warps=8).hash)"
    assert run_program(machine, folder, program).split() != first[-1].split()[1:]


@pytest.mark.isolated
@pytest.mark.parametrize("element", ["float16", "int8"])
def test_a_card_with_no_tensor_cores_tries_every_config_without_them(start, machine, monkeypatch, element):
    from strata_kernels.live.trials import Trials

    def measure(self, built):
        variant = built.image.variant
        return 1000 + variant.threads if variant.tensor_cores else 1000 - variant.threads

    kernels = start(75)
    monkeypatch.setattr(Trials, "_measure", measure)
    source = kernels.product
    if element == "int8":
        source._unsafe_update_src(
            source.src.replace("tl.float32", "tl.int32").replace("b, total", "b, total, out_dtype=tl.int32")
        )
    tuned = autotuned(source, [({"K": 32}, warps) for warps in (2, 4, 8)], None, machine)
    handle = tuned[(1,)](Tensor(element), Tensor(element), Tensor(), 5, M=32)
    assert tuned.best_config.num_warps == 8
    assert "mma." not in handle.asm["ptx"]
    assert ("dp4a" in handle.asm["ptx"]) == (element == "int8")


@pytest.mark.isolated
def test_hopeless_and_failing_configs_are_dropped_before_they_are_compiled(start, machine, compiles):
    kernels = start(75)
    tuned = autotuned(kernels.product, [({"M": 256}, 1), ({"M": 32}, 4)], lambda launch: 1, machine)
    tuned[(1,)](HALF, HALF, Tensor(), 5, K=16)
    assert set(compiles()) == {"product[M=32, K=16]"}
    tuned = autotuned(kernels.checked, [({"BLOCK": 16},), ({"BLOCK": 32},)], lambda launch: 1, machine, ())
    tuned[(1,)](Tensor())
    assert tuned.best_config.kwargs == {"BLOCK": 32}


@pytest.mark.isolated
def test_a_config_that_cannot_fit_is_passed_over_and_an_error_if_all_are(start, machine):
    kernels = start(75)
    large = ({"BLOCK": 32768}, 32)
    tuned = autotuned(kernels.shuffle, [large, ({"BLOCK": 64},)], lambda launch: 1, machine, ())
    tuned[(1,)](Tensor(), Tensor("int32"))
    assert tuned.best_config.kwargs == {"BLOCK": 64}
    with pytest.raises(triton.OutOfResources, match="131072 bytes"):
        autotuned(kernels.shuffle, [large, large], None, machine, ())[(1,)](Tensor(), Tensor("int32"))


@pytest.mark.isolated
@pytest.mark.parametrize(("gpu", "env"), [(90, {"STRATA_KERNELS_AS": "sm75"}), (75, {"STRATA_KERNELS_TUNE": "0"})])
def test_with_no_timing_the_first_config_that_suits_is_the_only_one_compiled(start, machine, compiles, gpu, env):
    kernels = start(gpu, **env)
    configs = [({"M": 256}, 1), ({"M": 64}, 4), ({"M": 32}, 4)]
    autotuned(kernels.product, configs, None, machine)[(1,)](HALF, HALF, Tensor(), 5, K=16)
    assert compiles() == ["product[M=64, K=16]"]
    assert len(machine.calls("launch")) == 1


@pytest.mark.isolated
def test_a_config_that_the_program_has_put_into_the_autotuners_cache_is_used(start, machine):
    tuned = autotuned(start(75).bump, [({"BLOCK": 64},), ({"BLOCK": 128},)], None, machine, "n")
    tuned.cache[7, "float32"] = triton.Config({"BLOCK": 32}, num_warps=1)
    tuned[(1,)](Tensor(), 7)
    assert [launch.threads for launch in machine.calls("launch")] == [32]


@pytest.mark.isolated
def test_a_long_wait_shows_progress(start, machine, monkeypatch, caplog):
    monkeypatch.setattr("strata_kernels.live.progress._SECONDS_TO_FIRST_LINE", 0)
    autotuned(start(75).bump, [({"BLOCK": 64},), ({"BLOCK": 128},)], lambda launch: 1, machine, "n")[(1,)](Tensor(), 7)
    assert "compiling bump for sm75 (0 s, 2 of 2 configs left)" in caplog.text


def test_an_exported_project_builds_what_ran_with_its_winner(machine, folder, tmp_path, capsys):
    live = run_program(machine, folder, TUNED + "bump[(1,)](Tensor(), 7, 128)").splitlines()[-1]
    project = Project(tmp_path / "My Models")
    assert main(["cache", "export", str(project.folder)]) == 0
    assert "Wrote my-models-kernels, with 2 kernels from live_kernels." in capsys.readouterr().out
    assert not [file for file in project.folder.iterdir() if str(tmp_path) in file.read_text()]
    (winner,) = json.loads((project.folder / "tuning.json").read_text())["winners"]
    assert winner["without"] == "prefetch"
    assert main(["cache", "export", str(project.folder)]) == 1
    assert "has a launches.jsonl already" in capsys.readouterr().err

    manifest = project.built("sm75")
    (built,) = (each for each in manifest.variants("live_kernels:product") if not each.general)
    assert built.without == "prefetch"
    program = "strata_kernels.activate('my-models-kernels', 'error')\n" + TUNED + "bump[(1,)](Tensor(), 7, 128)"
    path = os.pathsep.join([str(folder), str(project.site), *sys.path])
    assert run_program(machine, folder, program, PYTHONPATH=path).split() == [live.split()[0], built.sha256]


def test_export_names_a_kernel_that_has_no_file(machine, folder, tmp_path, capsys):
    program = """
    import linecache
    text = "@triton.jit\\ndef cell(x):\\n    tl.store(x, 1.0)\\n"
    linecache.cache["<cell>"] = len(text), None, text.splitlines(True), "<cell>"
    exec(compile(text, "<cell>", "exec"))
    cell[(1,)](Tensor())
    """
    run_program(machine, folder, program)
    assert machine.last.name == "cell"
    assert main(["cache", "export", str(tmp_path / "out")]) == 1
    assert "cell is in no file" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
