"""Whatever befalls a build, the next one succeeds with the same bytes, and no partial wheel appears."""

import os
import random
import re
import signal
import time
from pathlib import Path

import psutil
import pytest

from release.building import processes_of, triton_compiles, wait_until, wheels_in
from release.repacking import contents, wheel_of
from strata_build.compilers.objects import Workspace, compile_object
from strata_build.compilers.source_jobs import LocalCompiler
from strata_build.compilers.tools import Tools
from strata_build.compilers.triton_jobs import LocalWorkers
from strata_build.store import Store
from strata_build.toolchains import cuda_toolchain
from strata_kernels.processes.children import Children, CompileError
from strata_matrix import find_cell

pytestmark = pytest.mark.slow
SEED = int(os.environ.get("STRATA_TEST_SEED", "1"))

# The worst moment: a file is half written, and about to get its name.
DIE_WRITING = """
import os, sys
def hook(event, args):
    if event == "os.rename" and {part!r} in str(args[1]):
        os.truncate(args[0], os.path.getsize(args[0]) // 2)
        os.kill(os.getpid(), 9)
sys.addaudithook(hook)
"""
# From the nth on, each file that is written in this folder is really /dev/full.
DISK_FILLS = """
import itertools, os, sys
count = itertools.count(1)
def hook(event, args):
    is_created = event == "open" and args[1] is None and args[2] & os.O_CREAT  # by os.open, which gives no mode
    if is_created and str(args[0]).startswith({folder!r}) and next(count) >= {nth}:
        os.symlink("/dev/full", args[0])
sys.addaudithook(hook)
"""
FILE_SIZE_LIMIT = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0}))"


def assert_recovers(bench, expected, finished):
    bench.build()
    assert wheels_in(bench.out) == expected
    assert finished.items() <= bench.entries().items(), "finished work was done again"


def test_killed_at_random_moments(cold, expected):
    chance = random.Random(SEED)
    finished = {}
    for _ in range(4):
        # Measured in progress, so that the moments fall inside the build on a machine of any speed.
        goal = len(finished) + chance.randint(1, 3)
        build = cold.start()
        wait_until(lambda build=build, goal=goal: len(cold.entries()) >= goal or build.poll() is not None)
        time.sleep(chance.uniform(0, 0.05))
        build.kill()
        build.communicate()
        assert wheels_in(cold.out).items() <= expected.items()
        assert finished.items() <= cold.entries().items()
        finished = cold.entries()
        wait_until(lambda build=build: not processes_of(build))
    assert finished
    assert_recovers(cold, expected, finished)


def a_ptx_entry(bench):
    wanted = re.compile(rb"\.target sm_80.*\.entry scale", re.DOTALL)
    return next(path for path in sorted(bench.entries()) if wanted.search(path.read_bytes()))


def test_killed_while_writing(warm, expected):
    a_ptx_entry(warm).unlink()
    finished = warm.entries()
    for part in (str(warm.store), ".whl"):
        warm.build(prelude=DIE_WRITING.format(part=part), status=-signal.SIGKILL)
        assert not wheels_in(warm.out)
    abandoned = list(warm.out.iterdir())
    assert abandoned
    for path in abandoned:
        os.utime(path, (0, 0))
    assert_recovers(warm, expected, finished)
    assert {path.name for path in warm.out.iterdir()} == set(expected)


def test_two_builds_share_a_store_and_an_output_folder(cold, expected):
    builds = [cold.start(), cold.start()]
    while any(build.poll() is None for build in builds):
        assert wheels_in(cold.out).items() <= expected.items()
        time.sleep(0.02)
    assert all(cold.finish(build).compiled for build in builds), "they did not overlap"
    assert wheels_in(cold.out) == expected
    assert not [*cold.store.rglob("*.partial"), *cold.out.glob("*.partial")]


def test_a_full_disk(cold, expected):
    failed = cold.build(prelude=DISK_FILLS.format(folder=str(cold.store), nth=5), status=1)
    assert "No space left on device" in failed.err
    assert str(cold.store) in failed.err
    finished = cold.entries()
    assert len(finished) == 4

    # Here the compilers' own writes fail, and that must not be remembered as a fault in a kernel.
    cold.build(prelude=FILE_SIZE_LIMIT.format(2048), status=1)
    assert not wheels_in(cold.out)

    # The first wheel fits and the second does not, so neither replaces the earlier release's.
    earlier = dict.fromkeys(expected, b"an earlier wheel")
    cold.out.mkdir()
    for name, data in earlier.items():
        (cold.out / name).write_bytes(data)
    failed = cold.build(prelude=DISK_FILLS.format(folder=str(cold.out), nth=2), status=1)
    assert "No space left on device" in failed.err
    assert {path.name: path.read_bytes() for path in cold.out.iterdir()} == earlier
    assert_recovers(cold, expected, finished | cold.entries())


def test_damaged_entries_are_made_again_and_the_rest_are_kept(warm, reference, expected):
    chance = random.Random(SEED)

    def flip(data):
        at = chance.randrange(len(data))
        return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]

    stored = {path: path.read_bytes() for path in sorted(warm.entries())}
    images = tuple(data for name, data in contents(wheel_of(reference.out, "sm80")).items() if name.endswith(".cubin"))
    cubins = [path for path, data in stored.items() if data.endswith(images)]
    wheel = next(path for path, data in stored.items() if b'{"name": "tiny_sm80' in data)
    ptx = a_ptx_entry(warm)
    damaged = {
        cubins[0]: flip(stored[cubins[0]]),
        cubins[1]: b"",
        cubins[2]: stored[cubins[3]],  # whole, and under another's key
        ptx: flip(stored[ptx]),
        wheel: stored[wheel][:-100],
    }
    for path, data in damaged.items():
        path.write_bytes(data)
    assert_recovers(warm, expected, {path: inode for path, inode in warm.entries().items() if path not in damaged})
    assert {path: path.read_bytes() for path in stored} == stored


@pytest.fixture
def stalled(warm):
    """A build in which nvcc's preprocessor and one Triton compile would never end, and those two processes."""
    os.mkfifo(warm.project / "never.cuh")
    warm.edit("fill.cu", "value.cuh", "never.cuh")
    stall = "@triton.constexpr_function\ndef stall(seconds):\n    import time\n    time.sleep(seconds)\n"
    warm.edit("tiny_kernels.py", "@triton.jit\ndef product", f"{stall}\n\n@triton.jit\ndef product")
    warm.edit("tiny_kernels.py", "    tile = ", "    stall(600)\n    tile = ")
    warm.edit("strata.toml", '["fp16", "bf16"]', '["fp16"]')
    build = warm.start()

    def preprocessors():
        try:
            return [
                each for each in processes_of(build) if each.name() == "cc1plus" and "project/fill.cu" in each.cmdline()
            ]
        except psutil.Error:
            return []

    return build, [*wait_until(lambda: triton_compiles(build)), *wait_until(preprocessors)]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_leaves_no_child_and_no_scratch_file(warm, stalled, stop):
    build, _ = stalled
    build.send_signal(stop)
    assert "Stopped" in warm.finish(build, 130).err
    wait_until(lambda: not processes_of(build))
    assert not wheels_in(warm.out)
    assert not list(warm.scratch.iterdir())


def test_compilers_killed_for_memory_are_explained_and_not_remembered(warm, stalled):
    build, compilers = stalled
    before = warm.entries()
    for compiler in compilers:
        compiler.kill()  # as the kernel does
    failures = warm.finish(build, 1).err.split("\n- ")[1:]
    assert sorted(failure.split()[0] for failure in failures) == ["fill", "product[T=fp16]"]
    assert all("out of memory. Lower --jobs" in failure for failure in failures), failures
    assert warm.entries() == before


@pytest.mark.parametrize("source", ["triton", "cuda"])
def test_a_cubin_that_a_full_disk_cut_short_is_not_stored(cold, reference, source):
    """ptxas exits with 0 when it cannot write all of its output."""

    class CutShort(Children):
        def run(self, command, *, cwd, **options):
            result = super().run(command, cwd=cwd, **options)
            for cubin in [Path(command[-1])] if "files" in options else cwd.glob("**/*.cubin"):
                cubin.write_bytes(cubin.read_bytes()[:-8])
            return result

    toolchain = cuda_toolchain(find_cell("sm80-cu12"))
    children = CutShort()
    tools = Tools(Store(cold.store), children, LocalWorkers(children), LocalCompiler(Store(cold.store), children))
    with pytest.raises(CompileError, match="cut short"):
        if source == "cuda":
            workspace = Workspace(toolchain, {"project": cold.project})
            compile_object(workspace, "project/fill.cu", ["-arch=sm_80"], tools)
        else:
            ptx = next(
                data for name, data in contents(wheel_of(reference.out, "sm80")).items() if name.endswith(".ptx")
            )
            tools.triton.assemble(ptx, "sm_80", [], toolchain)
    assert not cold.entries()
