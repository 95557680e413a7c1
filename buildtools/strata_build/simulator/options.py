"""How a simulated card runs its launches."""

from typing import NamedTuple

LAUNCH_LIMIT = 300.0


class Options(NamedTuple):
    checks: bool = True  # of shared memory, for races and for what was never written. The others are always on
    seconds: float = LAUNCH_LIMIT  # that a launch may take
    cores: int = 0  # all of them, by default
