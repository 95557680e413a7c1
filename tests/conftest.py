import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import traceback
import zipfile
from pathlib import Path

import pytest

KIT = os.environ.get("STRATA_TEST_KIT")  # on another host than the build machine: see scripts/hosts.py


def pytest_configure(config):
    config.addinivalue_line("markers", "isolated: runs in a fork, since it loads a driver or patches Triton")
    config.addinivalue_line("markers", "slow: `nox -s tests` leaves it to `nox -s slow`")
    config.addinivalue_line("markers", "usual(archs): those that `nox -s tests` simulates, in tests/results")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("isolated"):
        return None
    if not hasattr(os, "fork"):
        return _run_in_new_process(pyfuncitem)
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run():
        import strata_kernels.runtime.cache

        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP would wait for threads that only the parent has
        strata_kernels.runtime.cache._loaded.clear()
        strata_kernels.runtime.driver.device.cache_clear()
        try:
            pyfuncitem.obj(**arguments)
            sender.send(("passed", ""))
        except pytest.skip.Exception as skipped:
            sender.send(("skipped", str(skipped)))
        except BaseException:
            sender.send(("failed", traceback.format_exc()))

    child = context.Process(target=run)
    child.start()
    sender.close()
    try:
        outcome, text = receiver.recv()
    except EOFError:
        outcome = "failed"
        text = "the test's process died"
    child.join()
    if outcome == "skipped":
        pytest.skip(text)
    if outcome == "failed":
        pytest.fail(text, pytrace=False)
    return True


def _run_in_new_process(item):
    if os.environ.get("STRATA_TEST_ISOLATED"):
        return None
    command = [sys.executable, "-m", "pytest", "--quiet", "--assert=plain", "-p", "no:cacheprovider", item.nodeid]
    env = os.environ | {"STRATA_TEST_ISOLATED": "1"}
    done = subprocess.run(command, cwd=item.config.rootpath, env=env, capture_output=True, text=True, errors="replace")
    if "1 skipped" in done.stdout:
        pytest.skip("in its own process")
    if done.returncode or "1 passed" not in done.stdout:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
    return True


@pytest.fixture(autouse=True)
def local_cache(tmp_path_factory, monkeypatch):
    """No test reads or fills its user's own."""
    folder = tmp_path_factory.mktemp("local") / "cache"
    monkeypatch.setenv("STRATA_KERNELS_CACHE", str(folder))
    return folder


@pytest.fixture
def project(tmp_path):
    from support.projects import Project

    return Project(tmp_path / "project")


@pytest.fixture(scope="session")
def standin_library(tmp_path_factory):
    if KIT:
        from support.standin import DRIVER

        return Path(KIT, DRIVER)
    from strata_matrix import BUILD_PLATFORM
    from support.kits import compile_standin

    return compile_standin(BUILD_PLATFORM, tmp_path_factory.mktemp("driver"))


@pytest.fixture
def install_cudart():
    """Lays out NVIDIA's own cudart as its wheel does, and gives the library's path."""

    def install(major, site):
        if KIT:
            (wheel,) = Path(KIT).glob(f"nvidia_cuda_runtime*-{major}.*.whl")
            with zipfile.ZipFile(wheel) as archive:
                return Path(
                    archive.extract(next(n for n in archive.namelist() if re.search(r"cudart(64|\.so)", n)), site)
                )
        from strata_build.toolchains import cuda_toolchain
        from strata_matrix import find_cell

        locked = cuda_toolchain(find_cell(f"sm75-cu{major}")).target_folder() / f"lib/libcudart.so.{major}"
        (site / "nvidia/cu13/lib").mkdir(parents=True)
        return Path(shutil.copy(locked, site / "nvidia/cu13/lib"))

    return install


@pytest.fixture
def machine(standin_library, tmp_path):
    from support.standin import Machine

    return Machine(standin_library, tmp_path / "driver.log")


@pytest.fixture(scope="session")
def sample_wheel(tmp_path_factory):
    """The sample project's wheel for a cell. STRATA_TEST_WHEELS names a folder of them, built elsewhere."""
    folder = Path(KIT or os.environ.get("STRATA_TEST_WHEELS") or tmp_path_factory.mktemp("sample")).absolute()

    def wheel(cell):
        pattern = f"sample_{cell.replace('-', '_')}-*.whl"
        if KIT and not any(folder.glob(pattern)):
            pytest.skip(f"this platform has no {cell}")
        if not any(folder.glob(pattern)):
            from strata_matrix import find_cell
            from support.projects import SAMPLE, strata_build

            arch, _, cuda = cell.partition("-cu")
            platform = find_cell(cell).platform
            result = strata_build(
                "wheel", SAMPLE, "--arch", arch, "--cuda", cuda, "--platform", platform, "--out", folder
            )
            assert result.status == 0, result.err
        return next(folder.glob(pattern))

    return wheel


@pytest.fixture
def install_sample(sample_wheel, tmp_path):
    """Puts cells of the sample project on sys.path, and gives the project's folder there."""
    site = tmp_path / "sïte packages 包"

    def install(*cells):
        shutil.rmtree(site, ignore_errors=True)
        for cell in cells:
            with zipfile.ZipFile(sample_wheel(cell)) as archive:
                archive.extractall(site)
        sys.path.insert(0, str(site))
        return site / "strata_caches/sample"

    yield install
    sys.path[:] = [entry for entry in sys.path if entry != str(site)]
