import shutil
import signal
from types import SimpleNamespace

import pytest

from release.building import Bench, wheels_in
from strata_build.commands.main import main


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The tiny project, built whole and undisturbed."""
    bench = Bench(tmp_path_factory.mktemp("reference"))
    bench.result = bench.build(arch="all")
    bench.of_one_arch = bench.out.with_name("sm80")
    bench.build("--out", bench.of_one_arch)
    return bench


@pytest.fixture(scope="session")
def expected(reference):
    """What a build for sm80 must write. Its main wheel names no other cell."""
    cells = {name: data for name, data in wheels_in(reference.out).items() if "sm80" in name}
    return wheels_in(reference.of_one_arch) | cells


@pytest.fixture
def cold(tmp_path):
    bench = Bench(tmp_path / "cold")
    yield bench
    bench.close()


@pytest.fixture
def warm(tmp_path, reference):
    """With a copy of the reference's store, at another path."""
    bench = Bench(tmp_path / "warm", reference)
    yield bench
    bench.close()


@pytest.fixture
def dist(tmp_path, reference):
    return shutil.copytree(reference.out, tmp_path / "dist")


@pytest.fixture
def command(capsys):
    def run(*arguments):
        handler = signal.getsignal(signal.SIGTERM)
        try:
            code = main([str(argument) for argument in arguments])
        finally:
            signal.signal(signal.SIGTERM, handler)
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run
