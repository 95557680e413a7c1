"""A folder that passes for a CUDA toolkit. Its compilers are scripts that start a module of ours.

Programs find them through CUDA_HOME, CXX and the PATH. The rest of the folder links to the machine's own toolkit.
"""

import contextlib
import importlib.util
import itertools
import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import strata_kernels
import strata_matrix
from strata_kernels.format.compiler_runs import PROBES, key_of
from strata_kernels.interop.toolchain_folders import is_c_librarys
from strata_matrix.tuples import NamedTuple

PLAIN = "STRATA_KERNELS_PLAIN_COMPILER"  # while it is set, each script runs the machine's own tool at once
_USUAL_HOME = "/usr/local/cuda"
_ON_PATH = "path"  # a folder of the scripts alone, so that no other tool moves up the PATH
_MARKER = "stand-in.json"
_REPLACED = ("CUDA_HOME", "CXX")
_START = "import sys; sys.path += {paths!r}; from {module} import main; sys.exit(main(*sys.argv[1:]))"


class Toolkit(NamedTuple):
    module: str  # whose `main` gets this folder, a script's name in it, and the script's arguments
    arguments: Any  # for that module
    home: str  # of the machine's own toolkit, if it has one
    real: dict[str, list[str]]  # what each script stands for. It is empty if the machine lacks that tool
    before: dict[str, str]  # those of the variables that we replace
    answers: dict[str, str] | None = None  # to `PROBES`, for a tool that the machine lacks. The scripts give them

    @classmethod
    def of_machine(cls, module: str, arguments: Any) -> "Toolkit":
        import shutil

        env = without_stand_in(os.environ)

        def found(*names: str) -> list[str]:
            paths = (shutil.which(name, path=env.get("PATH")) for name in names)
            return [os.path.abspath(path) for path in paths if path][:1]

        named = env.get("CUDA_HOME") or env.get("CUDA_PATH")
        wheels = [f"{entry}/nvidia/cu{cuda.major}/bin/nvcc" for cuda in strata_matrix.CUDAS for entry in sys.path]
        usual = [f"{named}/bin/nvcc", "nvcc"] if named else ["nvcc", f"{_USUAL_HOME}/bin/nvcc"]
        nvcc = found(*usual, *wheels)
        homes = [named, *(os.path.dirname(os.path.dirname(os.path.realpath(each))) for each in nvcc)]
        home = next(filter(os.path.isdir, filter(None, [*homes, None if named else _USUAL_HOME])), "")
        real = {"bin/nvcc": nvcc, "bin/cuobjdump": found(*([f"{home}/bin/cuobjdump"] if home else []), "cuobjdump")}
        real |= {"bin/c++": found("c++"), "bin/g++": found("g++")}
        if compiler := _split_compiler(env.get("CXX", ""))[0]:
            program = found(compiler[0])
            real[f"cxx/{os.path.basename(compiler[-1])}"] = program and program + compiler[1:]
        before = {name: env[name] for name in _REPLACED if name in env}
        return cls(module, arguments, home and os.path.abspath(home), real, before)

    @classmethod
    def at(cls, folder: str) -> "Toolkit":
        with open(os.path.join(folder, _MARKER), "rb") as file:
            return cls(*json.load(file))

    def write(self, parent: str) -> str:
        """The same toolkit gets the same folder, since a program may compile again if its compiler's path changes."""
        import shutil
        import tempfile

        folder = os.path.join(parent, key_of(self, sys.executable, _start_of(self.module)))
        if not is_stand_in(folder):
            os.makedirs(parent, mode=0o700, exist_ok=True)
            fresh = tempfile.mkdtemp(dir=parent)
            try:
                self._fill(fresh, folder)
                with contextlib.suppress(OSError):  # another process was first
                    os.rename(fresh, folder)
            finally:
                shutil.rmtree(fresh, ignore_errors=True)
        if not os.access(f"{folder}/bin/nvcc", os.X_OK):
            raise PermissionError(f"no program can be run from {parent}")
        return folder

    def _fill(self, fresh: str, folder: str) -> None:
        for script, real in self.real.items():
            plain = f'[ -z "${PLAIN}" ] || exec {shlex.join(real)} "$@"\n' if real else ""
            plain += "".join(self._answering(tool_of(script), real))
            ours = shlex.join([sys.executable, "-I", "-S", "-c", _start_of(self.module), folder, script])
            os.makedirs(os.path.dirname(path := os.path.join(fresh, script)), exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o700), "wb") as file:
                file.write(os.fsencode(f'#!/bin/sh\n{plain}exec {ours} "$@"\n'))
        os.mkdir(f"{fresh}/{_ON_PATH}")
        for name in os.listdir(f"{fresh}/bin"):
            os.symlink(f"../bin/{name}", f"{fresh}/{_ON_PATH}/{name}")
        for within in ("", "bin") if self.home else ():
            with contextlib.suppress(FileNotFoundError):
                for name in {*os.listdir(f"{self.home}/{within}")} - {*os.listdir(f"{fresh}/{within}")}:
                    # Debian's toolkit is /usr, and searching its headers early breaks the C++ library's.
                    if not is_c_librarys(own := os.path.join(self.home, within, name)):
                        os.symlink(own, os.path.join(fresh, within, name))
        with open(os.path.join(fresh, _MARKER), "w", encoding="utf-8") as marker:
            json.dump(self, marker)

    def _answering(self, tool: str, real: list[str]) -> Iterator[str]:
        """A question is about the tool that a miss would go to, if there is one. Starting Python would be slower."""
        for flag in PROBES[tool] if self.answers else ():
            said = shlex.quote((self.answers or {})[f"{tool} {flag}"])
            reply = f'exec {shlex.join(real)} "$@"' if real else f"{{ printf %s {said}; exit; }}"
            yield f'[ "$*" != {flag} ] || {reply}\n'

    def variables(self, folder: str) -> dict[str, str]:
        """What leads a program to the folder."""
        path = without_stand_in(os.environ).get("PATH", os.defpath)
        found = {"CUDA_HOME": folder, "PATH": os.pathsep.join(filter(None, [f"{folder}/{_ON_PATH}", path]))}
        for script in (each for each in self.real if each.startswith("cxx/")):
            found["CXX"] = " ".join([f"{folder}/{script}", *_split_compiler(self.before["CXX"])[1]])
        return found


def tool_of(script: str) -> str:
    name = script.removeprefix("bin/")
    return name if name in ("nvcc", "cuobjdump") else "c++"


def _start_of(module: str) -> str:
    parents = (os.path.dirname(os.path.realpath(each.__path__[0])) for each in (strata_kernels, strata_matrix))
    home = importlib.util.find_spec(module.partition(".")[0])
    own = [os.path.dirname(os.path.realpath(each)) for each in (home and home.submodule_search_locations) or ()]
    return _START.format(paths=list(dict.fromkeys([*parents, *own])), module=module)


def _split_compiler(variable: str) -> tuple[list[str], list[str]]:
    """The compiler, after any launcher such as ccache, and its flags."""
    words = variable.split()
    compiler = list(itertools.takewhile(lambda word: not word.startswith("-"), words))
    return compiler, words[len(compiler) :]


def is_stand_in(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, _MARKER))


def without_stand_in(env: Mapping[str, str]) -> dict[str, str]:
    plain = dict(env)
    if "PATH" in env:
        entries = env["PATH"].split(os.pathsep)
        plain["PATH"] = os.pathsep.join(each for each in entries if not (each and is_stand_in(os.path.dirname(each))))
    if (home := env.get("CUDA_HOME")) and is_stand_in(home):
        ours = [name for name in _REPLACED if env.get(name, "").startswith(home)]
        plain = {name: value for name, value in plain.items() if name not in ours}
        plain |= {name: value for name, value in Toolkit.at(home).before.items() if name in ours}
    return plain


def plain_environment() -> dict[str, str]:
    """For one of the machine's own tools, which may start others by a path that leads to our scripts."""
    return without_stand_in(os.environ) | {PLAIN: "1"}


def become(command: list[str]) -> NoReturn:
    import signal

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the tool would inherit that
    os.execve(command[0], command, plain_environment())


def set_environment(values: Mapping[str, str | None]) -> dict[str, str | None]:
    """Gives what undoes it."""
    before = {name: os.environ.get(name) for name in values}
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    return before


@contextlib.contextmanager
def own_compilers() -> Iterator[None]:
    """Within the block, this process finds the machine's own tools."""
    plain = plain_environment()
    before = set_environment({name: plain.get(name) for name in ("PATH", PLAIN, *_REPLACED)})
    try:
        yield
    finally:
        set_environment(before)


def torchs_cuda_major() -> int | None:
    """Of the torch that `import torch` would load."""
    spec = importlib.util.find_spec("torch") if "torch" not in sys.modules else sys.modules["torch"].__spec__
    with (
        contextlib.suppress(OSError),
        open(f"{os.path.dirname((spec and spec.origin) or '/')}/version.py", "rb") as file,
    ):
        if found := re.search(rb"(?m)^cuda\b.*= *['\"](\d+)", file.read()):
            return int(found[1])
    return None
