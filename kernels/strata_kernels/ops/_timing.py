"""Time on the GPU, without the host's share."""

import itertools
import statistics
from collections.abc import Callable, Sequence

import torch


def gpu_seconds(calls: Sequence[Callable[[], object]], *, repeats: int = 7) -> float:
    """The median time of one call, from replays of a CUDA graph that makes each of these once."""
    for call in calls[:2]:
        call()
    graph = torch.cuda.CUDAGraph()
    # Not torch.cuda.graph, whose stream belongs to the device that first used it.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    graph.replay()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    events[-1].synchronize()
    milliseconds: list[float] = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    return statistics.median(milliseconds) / 1000 / len(calls)
