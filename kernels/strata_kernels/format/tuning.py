"""The tuning file's rows, and its one writer: the fastest config of each launch, on each arch."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

from strata_kernels.format.entries import tuning_id
from strata_kernels.format.signature import Constants, Json, Signature, parse_signature

FORMAT = 2  # a file has the oldest format that can say it, and only `without` needs this one


@dataclass(frozen=True)
class Winner:
    arch: str
    kernel: str
    constants: Constants
    signature: Signature
    key: Constants
    config: Constants
    gpu: str
    microseconds: float
    without: str = ""  # the optional lowering that it was faster without

    @classmethod
    def from_json(cls, row: Json) -> "Winner":
        return replace(cls(**row), signature=parse_signature(row["signature"]))

    def as_json(self) -> Json:
        return {name: value for name, value in asdict(self).items() if value or name != "without"}

    @property
    def id(self) -> str:
        return tuning_id(self.kernel, self.constants, self.signature, self.key)


def format_winners(winners: Iterable[Winner]) -> bytes:
    """One winner a line. Of two for the same launch and arch, the later stays."""
    latest = {(winner.arch, winner.kernel, winner.id): winner for winner in winners}
    rows = ",\n".join(json.dumps(latest[key].as_json()) for key in sorted(latest))
    version = FORMAT if any(winner.without for winner in latest.values()) else 1
    return f'{{"format": {version}, "winners": [\n{rows}\n]}}\n'.encode()
