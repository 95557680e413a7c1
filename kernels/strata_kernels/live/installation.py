"""What live compiles depend on: the program's Triton, with its ptxas, and our own lowerings."""

from __future__ import annotations

import functools
import hashlib
import os
import stat
import sys
from collections.abc import Iterator

import strata_kernels
import strata_matrix
from strata_kernels.format.privacy import REPEATABLE
from strata_kernels.interop.patches import release_of
from strata_matrix import KNOWN_RELEASES, Arch, Version
from strata_matrix.tuples import NamedTuple

VOLTA_VARIABLE = "STRATA_KERNELS_VOLTA_TRITON"
_TRITONS_CODE = (
    "_C",
    "backends/nvidia/bin",
    "backends/nvidia/lib",
    "backends/nvidia/compiler.py",
    "compiler",
    "language",
)
_OUR_CODE = ("lowering", "faults", "interop/triton", "live")
_PTXAS_VARIABLES = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")
_DEBUGGING = ("MLIR_ENABLE_DUMP", "LLVM_IR_ENABLE_DUMP", "USE_IR_LOC")


class Installation(NamedTuple):
    triton: str  # the package's folder
    older_triton: str | None
    fingerprint: str

    @classmethod
    def read(cls) -> Installation:
        """Sizes and times stand for the files, since hashing them is most of what Triton's own warm start costs."""
        triton = sys.modules["triton"]
        folder = os.path.dirname(os.path.abspath(str(triton.__file__)))
        older = os.environ.get(VOLTA_VARIABLE)
        older = os.path.abspath(os.path.join(os.path.expanduser(older), "triton")) if older else None
        paths = [os.path.join(folder, part) for part in _TRITONS_CODE]
        paths += filter(None, [older and os.path.join(older, "_C"), *map(os.environ.get, _PTXAS_VARIABLES)])
        facts = triton.__version__, own_fingerprint(), [sorted(_stamps(path)) for path in paths]
        return cls(folder, older, hashlib.sha256(repr(facts).encode()).hexdigest())


@functools.cache
def own_fingerprint() -> str:
    """Two builds of one version may differ."""
    paths = [os.path.join(strata_kernels.__path__[0], part) for part in _OUR_CODE]
    paths.append(os.path.join(strata_matrix.__path__[0], "matrix.json"))
    facts = strata_kernels.__version__, [sorted(_stamps(path)) for path in paths]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _stamps(path: str) -> Iterator[tuple[int, int]]:
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            for name in os.listdir(path):
                yield from () if name == "__pycache__" else _stamps(f"{path}/{name}")
        else:
            yield status.st_size, int(status.st_mtime)  # an image's layers keep only whole seconds
    except OSError:
        return


def volta_advice(arch: Arch) -> str:
    release = arch.matmul_triton
    return (
        f"Only the back end of Triton {release} can use them. To add it beside your own Triton, run "
        f'`pip install --no-deps --target DIR "triton=={release}.*"`, and set {VOLTA_VARIABLE}=DIR.'
    )


def why_no_live_compiles(triton: Version) -> str | None:
    if os.environ.get("STRATA_KERNELS_LIVE") == "0":
        return "STRATA_KERNELS_LIVE is 0"
    if sys.platform != "linux":
        return "live compiles need Linux"
    oldest = Version.parse(KNOWN_RELEASES["triton"]["supported_from"])
    return f"live compiles need Triton {oldest} or later" if triton < oldest else None


def why_left_to_triton(settings: dict[str, str]) -> str | None:
    """Why a compile that starts now, with these settings of Triton's, is one that only Triton itself can do."""
    if reason := why_no_live_compiles(release_of(sys.modules["triton"])):
        return reason
    if unknown := settings.keys() - REPEATABLE:
        return f"{min(unknown)} is set"
    knobs = sys.modules["triton.knobs"]
    watchers = (
        knobs.compilation.dump_ir,
        knobs.compilation.listener,
        knobs.nvidia.dump_nvptx,
        knobs.nvidia.dump_ptxas_log,
    )
    if any(watchers) or any(os.environ.get(name, "0") not in ("", "0") for name in _DEBUGGING):
        return "Triton's own stages are being watched"
    return "line information is asked for" if os.environ.get("TRITON_DISABLE_LINE_INFO") == "0" else None
