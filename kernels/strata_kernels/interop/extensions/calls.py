"""What a call of `load` or `load_inline` asks for, in words that are the same on every machine.

Each folder that it names becomes `folder0`, `folder1` and so on. Recordings and wheels hold `LoadCall.key`, so what
goes into that must never change.
"""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from strata_kernels.format.flags import without_arch
from strata_kernels.format.signature import NotAValueError
from strata_kernels.format.sources import SourceReader, Sources
from strata_kernels.interop.extensions.links import Links, words_of
from strata_kernels.interop.extensions.private import NVCC_VARIABLES, path_in_flags, without_line_paths
from strata_kernels.interop.extensions.requests import LoadRequest

TVM_FFI_INCLUDE = "-Itvm_ffi"  # where the loader puts its own headers, if that is not first
# Most calls need none of the next three, so they are compiled on use.
_ABSOLUTE_INCLUDE = r"""(#[ \t]*include[ \t]*)["<](/[^">\n]+)[">]"""
# The build finds each library by itself, and these change nothing that a program can see.
_PLAIN_LINKING = (
    r"-[Ll].*|-shared|-s|-g|-O\w|-fopenmp|-pthread|-fPIC"
    r"|-Wl,(-rpath.*|-z,\w+|--(no-)?as-needed|--no-undefined|--gc-sections)"
)
_UNSUPPORTED = ("sycl_sources", "with_sycl", "is_standalone", "embed_cubin")
_SHAPING = ("functions", "with_pytorch_error_handling", "no_implicit_headers", "is_python_module")
_ARCH_LISTS = {"torch": "TORCH_CUDA_ARCH_LIST", "tvm-ffi": "TVM_FFI_CUDA_ARCH_LIST"}


class LoadCall:
    """Raises NotAValueError for one that no wheel could answer."""

    def __init__(self, request: LoadRequest) -> None:
        self.request = request
        arguments = request.arguments
        if unsupported := [name for name in _UNSUPPORTED if arguments.get(name)]:
            raise NotAValueError(f"it sets {unsupported[0]}, which the build lacks")
        if arguments.get("backend") not in (None, "cuda"):
            raise NotAValueError(f"it is for {arguments['backend']}, not CUDA")
        if not re.fullmatch(r"[\w.-]{1,200}", request.name, re.ASCII):
            raise NotAValueError("its name has other characters than letters, digits, dots, hyphens and underscores")
        start = arguments.get("build_directory")
        self._start = os.path.abspath(start) if start else None
        self.links = Links(self._start)
        self.included: list[str] = []  # files that an inline source includes by their whole path
        resolve = os.path.realpath if request.loader == "tvm-ffi" else os.path.abspath
        self.sources = list(dict.fromkeys(self.links.file(resolve(file)) for file in request.files))
        self.texts = {
            name: list(map(self._portable, request.listed(name)))
            for name in ("cpp_sources", "cuda_sources")
            if request.is_inline
        }
        self.specific: set[int] = set()
        for major, minor in re.findall(r"(\d+)\.(\d)[af]", os.environ.get(_ARCH_LISTS[request.loader], "")):
            self.specific.add(int(major + minor))
        self.from_environment: dict[str, list[str]] = {}  # flags, by their variable
        direct = self._direct_flags()
        self.flags, self.host_flags = map(self.links.wrapped, direct)
        if flag := path_in_flags([*self.flags, *self.host_flags]):
            raise NotAValueError(f"its flag {flag} names a path of this machine")
        linking = words_of(request.listed("extra_ldflags"))
        for previous, flag in zip(["", *linking], linking, strict=False):
            if not (re.fullmatch(_PLAIN_LINKING, flag) or previous in ("-L", "-l")):
                raise NotAValueError(f"it links with {flag}, which the build cannot pass on")
        libraries = [flag for flag in linking if flag.startswith("-l")]
        shaping = {name: _plain(arguments[name]) for name in _SHAPING if name in arguments}

        def key_with(flags: list[str], host_flags: list[str]) -> str:
            parts = [request.loader, request.name, self.sources, self.texts, flags, host_flags, libraries, shaping]
            return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

        self.key = key_with(self.flags, self.host_flags)
        # Release 0.2.0 left a path in a flag such as -Xcompiler=-I/path, and its recordings have that key.
        self.keys = (self.key, key_with(*direct))

    @property
    def folders(self) -> list[str]:
        return self.links.folders

    @property
    def include(self) -> list[str]:
        return self.links.include

    @property
    def forced(self) -> list[str]:
        return self.links.forced

    def files(self, names: Sequence[str]) -> Sources:
        """All that it may read, as they are now."""
        folder = {f"folder{index}": path for index, path in enumerate(self.folders)}
        roots = [(folder[link], name) for link, _, name in (file.partition("/") for file in self.reads)]
        return Sources(roots, self.include_folders, names, SourceReader())

    @property
    def include_folders(self) -> list[str]:
        return [self.folders[int(link.removeprefix("folder"))] for link in self.include]

    @property
    def reads(self) -> list[str]:
        return [*self.sources, *self.forced, *self.included]

    def _portable(self, text: str) -> str:
        # The loader writes an inline source into its build folder, so a quoted name is looked for there first.
        for name in re.findall(r'#[ \t]*include[ \t]*"([^/"][^"]*)"', text) if self._start else ():
            if os.path.isfile(os.path.join(self._start or "", name)):
                raise NotAValueError(f"it includes {name} from its build folder. Move that to an include folder")
        return without_line_paths(re.sub(_ABSOLUTE_INCLUDE, self._relative_include, text))

    def _relative_include(self, found: re.Match[str]) -> str:
        if not os.path.isfile(found[2]):
            return found[0]
        self.included.append(self.links.file(found[2]))
        return f'{found[1]}"../{self.included[-1]}"'

    def _direct_flags(self) -> tuple[list[str], list[str]]:
        """nvcc's flags and the host compiler's, with links in their own options."""
        request = self.request
        paths = [f"-I{os.path.abspath(path.strip())}" for path in request.listed("extra_include_paths")]
        before, after = (self._device_words([os.environ.get(name, "")]) for name in NVCC_VARIABLES)
        device = self._device_words(request.listed("extra_cuda_cflags"))
        host = _expanded_by_nothing(words_of(request.listed("extra_cflags")))
        self.links.command(paths)  # these have the first numbers, wherever they are searched
        in_compiler = list(itertools.dropwhile(lambda word: word[:1] != "-", words_of([os.environ.get("CXX", "")])))
        flags, before, after = self._in_search_order(before, paths, device, after)
        host_flags, in_compiler, _ = self._in_search_order(in_compiler, paths, host, [])
        for name, given in zip((*NVCC_VARIABLES, "CXX"), (before, after, in_compiler), strict=True):
            self.from_environment[name] = Links(self._start).wrapped(given)
        return flags, host_flags

    def _device_words(self, flags: Sequence[str]) -> list[str]:
        kept, specific = without_arch(words_of(flags))
        self.specific |= specific
        return _expanded_by_nothing(kept)

    def _in_search_order(
        self, before: list[str], paths: list[str], own: list[str], after: list[str]
    ) -> tuple[list[str], list[str], list[str]]:
        """All of one compiler's flags, then `before` and `after` with their links.

        Keys have `extra_include_paths` first, unless the loader searches another folder sooner.
        """
        if self.request.loader == "torch":
            before, paths, own, after = self.links.command(before, paths, own, after)
            sooner = before
            own_headers = []
            later = own + after
        else:
            before, own, paths, after = self.links.command(before, own, paths, after)
            sooner = before + own
            own_headers = [TVM_FFI_INCLUDE]
            later = after
        flags = sooner + own_headers + paths + later if "-I" in sooner else paths + sooner + later
        return flags, before, after


def _expanded_by_nothing(flags: list[str]) -> list[str]:
    for flag in flags:
        if re.search("[$`]", flag) and not flag.startswith(("-Wl,", "-rpath")):
            raise NotAValueError(f"its flag {flag} would be expanded by ninja or the shell")
    return flags


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | bool):
        return value
    return dict(value) if hasattr(value, "keys") else list(value) if isinstance(value, Iterable) else bool(value)
