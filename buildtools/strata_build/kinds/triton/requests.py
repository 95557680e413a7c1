"""A variant as strata.toml or a recording asks for it."""

from dataclasses import dataclass, field

from strata_build.compilers.front_ends import Described
from strata_kernels.format.signature import Constants, Signature
from strata_matrix import Arch


@dataclass(frozen=True)
class PlannedConfig:
    config: Constants
    signature: Signature  # a descriptor's block depends on the config
    kernel: Described  # and so may the functions passed as constants
    tuned_for: tuple[str, ...] = ()
    override: dict[str, int] = field(default_factory=dict)  # what it is built with in place of the caller's values
    without: str = ""


@dataclass(frozen=True)
class Request:
    """One variant, with its configs in order of preference."""

    kernel: str
    label: str
    signature: Signature
    constants: Constants
    candidates: tuple[PlannedConfig, ...]
    general: bool
    way_out: str  # how the project can leave it out
    key: Constants  # the autotuner's
    unsupported: str | None = None
    optional: bool = False
    instructions: tuple[str, ...] = ()
    settings: dict[str, str] | None = None  # Triton's, where a recording tells them
    site: str | None = None  # where a recorded kernel was launched
    free: frozenset[str] = frozenset()  # the constants that an override may change
    grid: frozenset[str] = frozenset()  # those of them that its grid function read

    def way_to_shrink(self, arch: Arch, tile: Constants) -> str:
        """The start of a sentence. The tile is one that fits, if any is known."""
        if self.site is None:
            return "Add a smaller config"
        place = f" at {self.site}" if self.site else ""
        if not tile:
            return f"Launch it with smaller tiles{place}"
        if not self.free.issuperset(tile):
            return f"Its grid does not follow its tile, so launch it with a smaller one{place}"
        values = ", ".join(f"{name} = {value}" for name, value in tile.items())
        keys = f'function = "{self.kernel}", arch = "{arch}" and config = {{ {values} }}'
        return f"Add an [[override]] to the project with {keys}"
