import importlib
import os
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from audit.samples import Samples
from strata_kernels.cli import main


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    folder = Path(os.environ.get("STRATA_TEST_SAMPLES") or tmp_path_factory.mktemp("samples")).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return Samples(folder)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


def as_bytes(content):
    return content.read_bytes() if isinstance(content, Path) else content


@pytest.fixture
def make_wheel(tmp_path):
    def make(name, files, method=zipfile.ZIP_DEFLATED):
        path = tmp_path / f"{name}-1.0-py3-none-any.whl"
        with zipfile.ZipFile(path, "w", method, compresslevel=1) as archive:
            for file, content in files.items():
                archive.writestr(file, as_bytes(content))
            archive.writestr(f"{name}-1.0.dist-info/METADATA", f"Name: {name}\nVersion: 1.0\n")
        return path

    return make


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out a package as pip would, ahead of this environment's. Importing it fails the test."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def lay_out(module, files, distribution=None, record=True):
        monkeypatch.delitem(sys.modules, module, raising=False)
        files = {f"{module}/__init__.py": b"raise SystemExit('a package under audit was imported')"} | files
        for name, content in files.items():
            (site / name).parent.mkdir(parents=True, exist_ok=True)
            (site / name).write_bytes(as_bytes(content))
        if record:
            info = site / f"{distribution or module}-1.0.dist-info"
            info.mkdir(exist_ok=True)
            (info / "RECORD").write_text("".join(f"{name},,\n" for name in files))
        importlib.invalidate_caches()
        return site

    return lay_out


@pytest.fixture
def install_torch(install):
    def lay_out(cuda, library=None):
        files = {"torch/version.py": f"__version__ = '1.0'\ncuda: Optional[str] = {cuda!r}\n".encode()}
        return install("torch", files | ({"torch/lib/libtorch_cuda.so": library} if library else {}))

    return lay_out
