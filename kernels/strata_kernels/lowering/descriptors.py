"""Gathers and scatters through a tensor descriptor, on a card whose TMA lacks them.

Triton turns descriptors into pointers only for a card with no TMA at all. Its pass takes all of a kernel's, or none.
"""

from strata_kernels.lowering.model import Compiler, Lowering, Rewritten

_FEATURES = {"tt.descriptor_gather": "tma-gather", "tt.descriptor_scatter": "tma-scatter"}


def _rewrite(ir: str, compiler: Compiler) -> Rewritten | None:
    if any(name in ir and feature not in compiler.task.features for name, feature in _FEATURES.items()):
        return Rewritten(compiler.turn_descriptors_into_pointers(ir))
    return None


PLAIN_DESCRIPTORS = Lowering(
    name="plain-descriptors",
    effect="The kernel's descriptors use plain loads and stores, since TMA cannot gather or scatter here.",
    stage="ttir",
    concerns=r"tt\.descriptor_(gather|scatter)",
    rewrite=_rewrite,
    has=frozenset({"tma"}),
    lacks=frozenset({"tma-scatter"}),
)
