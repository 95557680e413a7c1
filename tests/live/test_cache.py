"""The local cache: proved hits, many processes, damage, a limit, and nowhere to write."""

import importlib
import json
import os
import random
import signal
import threading
import time

import pytest
import triton

from strata_kernels import StrataError
from strata_kernels.cli import main
from strata_kernels.interop.triton.identity import identify
from strata_kernels.interop.triton.syntax import Syntax
from strata_kernels.live.slots import Slots
from strata_kernels.runtime.local_cache import LocalCache, user_cache
from support.live_program import output_of, run_program, start_program
from support.projects import MEANING

BUMP = "print(bump[(1,)](Tensor(), 7, 128).hash)\n"
SEVERAL = "for block in (32, 64, 128, 256):\n    bump[(1,)](Tensor(), 7, block)\n"


def key(number):
    return f"image-{number:032x}"


def test_a_second_process_imports_no_compiler(machine, folder):
    program = BUMP + "print([name for name in sys.modules if 'lowering' in name or name.endswith('front_end')])"
    compiling, image, _ = run_program(machine, folder, program).splitlines()
    assert compiling.startswith("Compiling bump")
    assert run_program(machine, folder, program).splitlines() == [image, "[]"]


@pytest.mark.parametrize(
    ("old", "new", "env", "is_hit"),
    [
        ("STEP = ", "# moved down\n\nSTEP = ", {}, True),
        ("constexpr(1)", "constexpr(2)", {}, False),
        ("x + STEP", "x - STEP", {}, False),
        ("x, n, BLOCK", "x, n: tl.int64, BLOCK", {}, False),
        ("", "", {"TRITON_DEBUG": "1"}, False),
        ("", "", {"TRITON_DEFAULT_FP_FUSION": "0"}, False),
    ],
)
def test_only_what_triton_would_compile_alike_is_a_hit(machine, folder, old, new, env, is_hit):
    run_program(machine, folder, BUMP)
    module = folder / "live_kernels.py"
    module.write_text(module.read_text().replace(old, new))
    assert ("Compiling" not in run_program(machine, folder, BUMP, **env)) == is_hit


def test_a_kernel_that_its_identity_cannot_vouch_for_is_proved_by_its_ir(machine, folder):
    with (folder / "live_kernels.py").open("a") as module:
        module.write("import os\n@triton.constexpr_function\ndef read(name):\n    return float(os.environ[name])\n")
        module.write("@triton.jit\ndef fill(x):\n    tl.store(x, read('VALUE'))\n")
    outputs = [run_program(machine, folder, "print(fill[(1,)](Tensor()).hash)", VALUE=value) for value in "121"]
    assert ["Compiling" in output for output in outputs] == [True, True, False]
    assert len({output.split()[-1] for output in outputs}) == 2


@pytest.mark.isolated
def test_a_syntax_that_was_kept_gives_the_same_identity(monkeypatch):
    monkeypatch.syspath_prepend(MEANING)
    kernels = [
        each
        for each in vars(importlib.import_module("meaning_kernels")).values()
        if isinstance(each, triton.JITFunction)
    ]
    assert len(kernels) > 5

    def kept(source):
        return Syntax.from_json(json.loads(json.dumps(Syntax(source).as_json())))

    for kernel in kernels:
        fresh, again = identify(kernel), identify(kernel, read=kept)
        assert again.hash == fresh.hash
        assert again.unproved == fresh.unproved
        assert vars(kept(kernel.src)).keys() == vars(Syntax(kernel.src)).keys() - {"_parts"}


def test_processes_that_start_at_once_compile_each_kernel_once(machine, folder):
    processes = [start_program(machine, folder, SEVERAL) for _ in range(4)]
    assert sum(output_of(process).count("Compiling") for process in processes) == 4
    assert len(machine.calls("launch")) == 16


def test_ranks_that_tune_the_same_configs_in_other_orders_compile_each_once(machine, folder):
    program = """
    import os, random
    configs = [triton.Config({"BLOCK": block}, 4, stages) for block in (32, 64, 128) for stages in (2, 3, 4)]
    random.Random(os.environ["RANK"]).shuffle(configs)
    triton.autotune(configs, [], do_bench=lambda launch, quantiles: [1])(bump)[(1,)](Tensor(), 7)
    """
    env = {"STRATA_KERNELS_JOBS": "2", "STRATA_KERNELS_TIMEOUT": "30"}
    processes = [start_program(machine, folder, program, RANK=str(rank), **env) for rank in range(4)]
    assert sum(output_of(process).count("Compiling") for process in processes) == 9


def test_a_lent_core_comes_back_without_waiting():
    """Its holder may have a lock that the core's borrower waits for, through another process."""
    slots = Slots(1)

    def lend():
        with slots.held(), slots.lent():
            assert slots.take(waits=False)

    thread = threading.Thread(target=lend, daemon=True)
    thread.start()
    thread.join(10)
    assert not thread.is_alive()
    assert not slots.take(waits=False)
    slots.give_back()
    assert slots.take(waits=False)


def test_a_process_that_is_killed_as_it_compiles_holds_up_no_other(machine, folder):
    first = start_program(machine, folder, BUMP)
    assert first.stdout.readline().startswith("Compiling")
    first.send_signal(signal.SIGKILL)
    first.communicate()
    assert "Compiling" in run_program(machine, folder, BUMP)
    assert machine.last.name == "bump"


def test_a_damaged_image_is_compiled_again(machine, folder, local_cache):
    before = run_program(machine, folder, BUMP)
    for file in local_cache.glob("*.strata"):
        file.write_bytes(file.read_bytes()[:-9])
    assert run_program(machine, folder, BUMP) == before
    assert "Compiling" not in run_program(machine, folder, BUMP)


def test_it_works_where_nothing_can_be_written(machine, folder):
    program = "import tempfile\ntempfile.tempdir = '/proc/none'\n" + BUMP + "strata_kernels.activate()\n" + BUMP
    output = run_program(machine, folder, program, STRATA_KERNELS_CACHE="/proc/none/cache", TMPDIR="/proc/none")
    assert output.count("Compiling") == 1
    assert len(machine.calls("launch")) == 2


def test_any_damage_is_a_miss(tmp_path):
    cache = LocalCache(str(tmp_path), 10**6)
    cache.put(key(1), {"a": b"first", "b": bytes(range(200))})
    file = tmp_path / f"{key(1)}.strata"
    whole = file.read_bytes()
    assert cache.get(key(1)).read("b") == bytes(range(200))
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            file.write_bytes(damaged)
            assert cache.get(key(1)) is None
    (tmp_path / f"{key(2)}.strata").write_bytes(whole)
    assert cache.get(key(2)) is None


def test_the_limit_drops_what_was_used_longest_ago_and_only_our_files(tmp_path):
    cache = LocalCache(str(tmp_path), 100_000)
    theirs = tmp_path / "thesis.strata"
    abandoned = tmp_path / f"{key(999)}.strata.{'0' * 16}"
    for file in (theirs, abandoned):
        file.write_bytes(b"text")
        os.utime(file, (0, 0))
    for number in range(40):
        cache.put(key(number), {"data": random.Random(number).randbytes(10_000)})
        os.utime(cache.path_of(key(number)), (time.time() - 10_000 + number,) * 2)
        assert cache.get(key(0))
        assert sum(file.size for file in cache.files()) <= 100_000
    assert cache.get(key(39))
    assert not cache.get(key(1))
    assert theirs.exists()
    assert not abandoned.exists()


def test_a_limit_of_0_writes_nothing_and_a_misspelt_one_is_named(local_cache, monkeypatch):
    monkeypatch.setenv("STRATA_KERNELS_CACHE_SIZE", "0")
    cache = user_cache()
    with cache.making(key(1), 1):
        cache.put(key(1), {"a": b"kept"})
    assert cache.get(key(1)).read("a") == b"kept"
    assert not local_cache.exists()
    monkeypatch.setenv("STRATA_KERNELS_CACHE_SIZE", "lots")
    with pytest.raises(StrataError, match="STRATA_KERNELS_CACHE_SIZE: 'lots' is not a size"):
        user_cache()


def test_list_and_clear(machine, folder, local_cache, capsys):
    run_program(machine, folder, SEVERAL)
    (local_cache / "notes.txt").write_text("mine")
    assert main(["cache"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:3] == ["sm75", "4", "images"]
    assert main(["cache", "clear"]) == 0
    assert list(local_cache.glob("*.strata")) == []
    assert (local_cache / "notes.txt").exists()
