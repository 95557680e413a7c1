"""Where engines keep what they have compiled. This is all that the project knows of any one of them.

An engine that finds its kernel there starts no compiler, so nothing could be recorded or compared. And what it makes
for a card that is only pretended must not stay in its user's cache.
"""

from pathlib import Path

_VARIABLES = (
    "DG_JIT_CACHE_DIR",  # DeepGEMM
    "FLASHINFER_WORKSPACE_BASE",
    "SGLANG_DG_CACHE_DIR",  # which SGLang copies to DeepGEMM's
    "SGLANG_JIT_CACHE_DIR",
    "TILELANG_CACHE_DIR",
)


def empty_jit_caches(work: Path) -> dict[str, str]:
    """For a workload's environment."""
    return {name: str(work / "jit" / name.lower()) for name in _VARIABLES}
