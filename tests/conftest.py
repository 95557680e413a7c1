import multiprocessing
import os
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "isolated: runs in a fork, since it loads a driver or patches Triton")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("isolated"):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run():
        import strata_kernels.runtime.driver

        strata_kernels._caches.clear()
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
        outcome, text = "failed", "the test's process died"
    child.join()
    if outcome == "skipped":
        pytest.skip(text)
    if outcome == "failed":
        pytest.fail(text, pytrace=False)
    return True


@pytest.fixture
def project(tmp_path):
    from support.projects import Project

    return Project(tmp_path / "project")


@pytest.fixture(scope="session")
def standin_library(tmp_path_factory):
    from strata_build.toolchains import HostCompiler
    from strata_matrix import CELLS

    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    source = Path(__file__).with_name("support") / "libcuda.c"
    gcc = HostCompiler(CELLS[0].platform).tool("gcc")
    subprocess.run([gcc, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
    return library


@pytest.fixture
def machine(standin_library, tmp_path):
    from support.standin import Machine

    return Machine(standin_library, tmp_path / "driver.log")


@pytest.fixture(scope="session")
def sample_wheel(tmp_path_factory):
    """The sample project's wheel for a cell. STRATA_TEST_WHEELS names a folder of them, built elsewhere."""
    folder = Path(os.environ.get("STRATA_TEST_WHEELS") or tmp_path_factory.mktemp("sample")).absolute()

    def wheel(cell):
        pattern = f"sample_{cell.replace('-', '_')}-*.whl"
        if not any(folder.glob(pattern)):
            from support.projects import SAMPLE, strata_build

            arch, _, cuda = cell.partition("-cu")
            result = strata_build("wheel", SAMPLE, "--arch", arch, "--cuda", cuda, "--out", folder)
            assert result.status == 0, result.err
        return next(folder.glob(pattern))

    return wheel


@pytest.fixture
def install_sample(sample_wheel, tmp_path):
    """Puts cells of the sample project on sys.path, and gives the project's folder there."""
    from support.projects import unpack

    site = tmp_path / "site"

    def install(*cells):
        shutil.rmtree(site, ignore_errors=True)
        sys.path.insert(0, str(unpack(map(sample_wheel, cells), site)))
        return site / "strata_caches/sample"

    yield install
    sys.path[:] = [entry for entry in sys.path if entry != str(site)]
