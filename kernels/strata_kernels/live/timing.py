"""Times launches on the GPU."""

import statistics
import sys
from collections.abc import Callable

_CACHE_FLUSH_BYTES = 256 << 20  # as in Triton's own benchmarks
_MICROSECONDS_EACH = 10_000
_FEWEST_REPEATS = 3
_MOST_REPEATS = 25


class Stopwatch:
    """For torch's current device and stream."""

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._flush = self._torch.empty(_CACHE_FLUSH_BYTES, dtype=self._torch.uint8, device="cuda")

    def microseconds(
        self, launch: Callable[[], object], before: Callable[[], object], after: Callable[[], object] = lambda: None
    ) -> float:
        """The median of several launches. What is done before and after each is not timed."""

        def time(count: int) -> list[float]:
            events = [[self._torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
            for start, end in events:
                before()
                self._flush.zero_()  # it also keeps the GPU busy while the host gets ahead
                start.record()
                launch()
                end.record()
                after()
            events[-1][1].synchronize()
            return [1000 * start.elapsed_time(end) for start, end in events]

        estimate = max(1.0, time(2)[1])
        return statistics.median(time(max(_FEWEST_REPEATS, min(_MOST_REPEATS, int(_MICROSECONDS_EACH / estimate)))))
