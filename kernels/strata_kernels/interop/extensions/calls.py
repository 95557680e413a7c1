"""What a call of `load` or `load_inline` asks for, in words that are the same on every machine.

Each folder that it names becomes `folder0`, `folder1` and so on. Recordings and wheels hold `LoadCall.key`, so what
goes into that must never change.
"""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from strata_kernels.format.flags import without_arch
from strata_kernels.format.signature import NotAValueError
from strata_kernels.format.sources import SourceReader, Sources
from strata_kernels.interop.extensions import LoadRequest

_TAKES_PATH = re.compile(
    r"(-I|-isystem|-iquote|-idirafter|--include-path|--system-include|-include|--pre-include)=?(.*)"
)
_SPELLED = {"--include-path": "-I", "--system-include": "-isystem", "--pre-include": "-include"}
_ABSOLUTE = re.compile(r"""(?:^|[=,"'< ])/[\w.]""")
# Most calls need neither of the next two, so they are compiled on use.
_ABSOLUTE_INCLUDE = r"""(#[ \t]*include[ \t]*)["<](/[^">\n]+)[">]"""
# The build finds each library by itself, and these change nothing that a program can see.
_PLAIN_LINKING = (
    r"-[Ll].*|-shared|-s|-g|-O\w|-fopenmp|-pthread|-fPIC"
    r"|-Wl,(-rpath.*|-z,\w+|--(no-)?as-needed|--no-undefined|--gc-sections)"
)
# A folder with one of these is the toolchain's, and the build has its own.
_TOOLCHAIN_HEADERS = (
    "cuda_runtime_api.h",
    "../cuda_runtime_api.h",
    "torch/extension.h",
    "torch/all.h",
    "Python.h",
    "stdio.h",
)
_UNSUPPORTED = ("sycl_sources", "with_sycl", "is_standalone", "embed_cubin")
_SHAPING = ("functions", "with_pytorch_error_handling", "no_implicit_headers", "is_python_module")
_ARCH_LISTS = {"torch": "TORCH_CUDA_ARCH_LIST", "tvm-ffi": "TVM_FFI_CUDA_ARCH_LIST"}


def is_toolchains(folder: str) -> bool:
    is_nvidias = re.search(r"-packages/nvidia/(cu[a-z0-9_]+|nvtx)/include", folder)
    return bool(is_nvidias) or any(os.path.isfile(os.path.join(folder, name)) for name in _TOOLCHAIN_HEADERS)


class LoadCall:
    """Raises NotAValueError for one that no wheel could answer."""

    def __init__(self, request: LoadRequest) -> None:
        self.request, arguments = request, request.arguments
        if unsupported := [name for name in _UNSUPPORTED if arguments.get(name)]:
            raise NotAValueError(f"it sets {unsupported[0]}, which the build lacks")
        if arguments.get("backend") not in (None, "cuda"):
            raise NotAValueError(f"it is for {arguments['backend']}, not CUDA")
        if not re.fullmatch(r"[\w.-]{1,200}", request.name, re.ASCII):
            raise NotAValueError("its name has other characters than letters, digits, dots, hyphens and underscores")
        self.folders: list[str] = []
        self.include: list[str] = []  # those of the folders that are on an include path
        self.forced: list[str] = []  # files that a flag includes in every source
        self.included: list[str] = []  # files that an inline source includes by their whole path
        resolve = os.path.realpath if request.loader == "tvm-ffi" else os.path.abspath
        self.sources = list(dict.fromkeys(self._file(resolve(file)) for file in request.files))
        self.texts = {
            name: [re.sub(_ABSOLUTE_INCLUDE, self._relative_include, text) for text in request.listed(name)]
            for name in ("cpp_sources", "cuda_sources")
            if request.is_inline
        }
        paths = self._flags(f"-I{os.path.abspath(path.strip())}" for path in request.listed("extra_include_paths"))
        before, after = (os.environ.get(f"NVCC_{end}_FLAGS", "") for end in ("PREPEND", "APPEND"))
        device, self.specific = without_arch(_words([before, *request.listed("extra_cuda_cflags"), after]))
        for major, minor in re.findall(r"(\d+)\.(\d)[af]", os.environ.get(_ARCH_LISTS[request.loader], "")):
            self.specific.add(int(major + minor))
        self.flags = paths + self._flags(device)
        self.host_flags = paths + self._flags(_words(request.listed("extra_cflags")))
        linking = _words(request.listed("extra_ldflags"))
        for previous, flag in zip(["", *linking], linking, strict=False):
            if not (re.fullmatch(_PLAIN_LINKING, flag) or previous in ("-L", "-l")):
                raise NotAValueError(f"it links with {flag}, which the build cannot pass on")
        libraries = [flag for flag in linking if flag.startswith("-l")]
        shaping = {name: _plain(arguments[name]) for name in _SHAPING if name in arguments}
        parts = [
            request.loader,
            request.name,
            self.sources,
            self.texts,
            self.flags,
            self.host_flags,
            libraries,
            shaping,
        ]
        self.key = hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def files(self, names: Sequence[str]) -> Sources:
        """All that it may read, as they are now."""
        folder = {f"folder{index}": path for index, path in enumerate(self.folders)}
        roots = [(folder[link], name) for link, _, name in (file.partition("/") for file in self.reads)]
        return Sources(roots, [folder[link] for link in self.include], names, SourceReader())

    @property
    def reads(self) -> list[str]:
        return [*self.sources, *self.forced, *self.included]

    def _link(self, folder: str) -> str:
        if (real := os.path.realpath(folder)) not in self.folders:
            self.folders.append(real)
        return f"folder{self.folders.index(real)}"

    def _file(self, path: str) -> str:
        if not os.path.isfile(path):
            raise NotAValueError(f"there is no file {path}")
        return f"{self._link(os.path.dirname(path))}/{os.path.basename(path)}"

    def _relative_include(self, found: re.Match[str]) -> str:
        if not os.path.isfile(found[2]):
            return found[0]
        self.included.append(self._file(found[2]))
        return f'{found[1]}"../{self.included[-1]}"'

    def _flags(self, flags: Iterable[str]) -> list[str]:
        kept, words = [], iter(flags)
        for flag in words:
            if not (found := _TAKES_PATH.fullmatch(flag)):
                if _ABSOLUTE.search(flag):
                    raise NotAValueError(f"its flag {flag} names a path of this machine")
                kept.append(flag)
                continue
            option, path = _SPELLED.get(found[1], found[1]), found[2] or next(words, "")
            if option == "-include":
                self.forced += [self._file(path)] if os.path.isabs(path) else []
                kept += [option, self.forced[-1] if os.path.isabs(path) else path]
            # A relative folder would be looked for in the compiler's own empty one.
            elif os.path.isabs(path) and os.path.isdir(path) and not is_toolchains(path):
                self.include = list(dict.fromkeys([*self.include, link := self._link(path)]))
                kept += [option, link]
        return kept


def _words(flags: Sequence[str]) -> list[str]:
    """Both loaders hand their flags to a shell."""
    try:
        return shlex.split(" ".join(flags))
    except ValueError:
        raise NotAValueError("one of its flags has a quote that is never closed") from None


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | bool):
        return value
    return dict(value) if hasattr(value, "keys") else list(value) if isinstance(value, Iterable) else bool(value)
