"""Tiny projects, built by the real command."""

import contextlib
import io
import json
import os
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path
from types import SimpleNamespace

from strata_build.commands.main import main
from strata_kernels.format.manifest import Manifest

SAMPLE = Path(__file__).with_name("sample")
ENGINE = Path(__file__).with_name("engine")
MEANING = Path(__file__).with_name("meaning")
SITUATIONS = Path(__file__).with_name("situations")
LOWERED = Path(__file__).with_name("lowered")
PROGRAMS = Path(__file__).with_name("programs")
DECLARED = Path(__file__).with_name("declared")
STAGING = Path(__file__).with_name("staging")
FAULTY = Path(__file__).with_name("faulty")
OWN_JIT = Path(__file__).with_name("own_jit")
LIVE = Path(__file__).with_name("live")
IS_THOROUGH = bool(os.environ.get("STRATA_TEST_THOROUGH"))  # where the simulator usually gets a sample
HEADER = '[cache]\nname = "demo"\nversion = "1.0"\n'
IMPORTS = "import triton\nimport triton.language as tl\n"
# Under -S, this does for the folder in argv[1] what PEP 829 says: it calls what .start files name, and no .pth line.
START_AS_PYTHON_3_18 = """
import pathlib, pkgutil, sys
sys.path.append(sys.argv[1])
for file in sorted(pathlib.Path(sys.argv[1]).glob("*.start")):
    for entry in file.read_text().split():
        pkgutil.resolve_name(entry)()
"""


def strata_build(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(list(map(str, arguments)))
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


def unpack(wheels, site):
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    return site


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.dist = folder / "dist"

    def write(self, toml=None, **files):
        """`kernels_py="..."` writes kernels.py, after Triton's imports."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if toml is not None:
            (self.folder / "strata.toml").write_text(HEADER + textwrap.dedent(toml))
        for name, text in files.items():
            path = self.folder / ".".join(name.replace("__", "/").rsplit("_", 1))
            path.parent.mkdir(exist_ok=True)
            imports = IMPORTS if name.endswith("_py") else ""
            path.write_text(imports + textwrap.dedent(text))
        return self

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / name).write_text(text.replace(old, new))

    def record(self, *options, run):
        """With no GPU. `run` holds Python's arguments."""
        out = self.folder / "launches.jsonl"
        with contextlib.chdir(self.folder):
            return strata_build("record", "--no-gpu", "--out", out, *options, "--", sys.executable, *run)

    def rows(self):
        return [json.loads(line) for line in (self.folder / "launches.jsonl").read_text().splitlines()]

    def build(self, arch, *options, cuda=12):
        return strata_build("wheel", self.folder, "--arch", arch, "--cuda", cuda, "--out", self.dist, *options)

    def built(self, arch, *options, cuda=12):
        """The manifest of a build that must succeed."""
        result = self.build(arch, *options, cuda=cuda)
        assert result.status == 0, result.err
        self.warnings = result.err
        self.site = self.folder / f"site{len(list(self.folder.glob('site*')))}"
        return Manifest(next(unpack(result.out.splitlines(), self.site).glob("strata_caches/*/sm*")))

    def refused(self, arch, status, *options, cuda=12):
        """The message of a build that must fail."""
        before = set(self.dist.glob("*"))
        result = self.build(arch, *options, cuda=cuda)
        assert result.status == status, result.err
        assert set(self.dist.glob("*")) == before
        return result.err.partition("error: ")[2]

    def run(self, *arguments, compilers=False, **env):
        """Python in a new process, with the last build's wheels and no GPU. By default it has no compiler."""
        start = f"import runpy, site, sys; site.addsitedir({str(self.site)!r}); sys.path.insert(0, ''); "
        start += "import os, strata_kernels; policy = os.environ.get('POLICY'); "
        start += "policy and strata_kernels.activate('demo', policy, record_misses=os.environ.get('MISSES')); "
        start += "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
        env |= {} if compilers else {"PATH": "", "CXX": "none", "CUDA_HOME": os.devnull}
        env |= {"CUDA_VISIBLE_DEVICES": "", "TVM_FFI_CACHE_DIR": str(self.folder / ".jit")}
        env |= {"TORCH_EXTENSIONS_DIR": str(self.folder / ".jit")}
        command = [sys.executable, "-c", start, *arguments]
        return subprocess.run(
            command, cwd=self.folder, env=os.environ | env, capture_output=True, text=True, check=False
        )
