"""torch.cuda and torch.accelerator, for a machine with one card that isn't there."""

import collections
import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

from strata_kernels.interop.card_figures import torch_properties
from strata_kernels.interop.fake_gpu import nvml
from strata_kernels.interop.fake_gpu.errors import NeedsGpuError
from strata_kernels.interop.patches import Patches
from strata_kernels.runtime.driver import Device

_NO_OPS = """
    init _lazy_init set_device synchronize empty_cache reset_peak_memory_stats reset_max_memory_allocated set_stream
    manual_seed manual_seed_all set_rng_state set_rng_state_all set_per_process_memory_fraction ipc_collect
    reset_accumulated_memory_stats seed seed_all
"""
_ZEROS = """
    current_device memory_allocated max_memory_allocated memory_reserved max_memory_reserved _exchange_device
    _maybe_exchange_device _get_nvml_device_index
"""
_INERT = "device device_of _DeviceGuard stream StreamContext Stream ExternalStream Event MemPool CUDAGraph"


class _Inert(contextlib.nullcontext[Any]):
    """A stream, an event, a graph or a device guard. Work on the CPU is already in order."""

    cuda_stream = idx = device_index = stream_id = priority = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        answers = {"elapsed_time": 1.0, "query": True, "record_event": self, "pool": (0, 0)}
        return lambda *args, **kwargs: answers.get(name)


@contextlib.contextmanager
def _use_mem_pool(*args: Any, **kwargs: Any) -> Iterator[None]:
    """Made as torch's own is, since Dynamo unwraps it."""
    yield


def _always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def patch_cuda_module(torch: Any, card: Device, patches: Patches, *, has_results: bool) -> None:
    cuda = torch.cuda
    figures = torch_properties(card)
    figures |= {"uuid": nvml.UUID, "is_integrated": 0, "is_multi_gpu_board": 0, "gcnArchName": card.name}
    figures |= {"pci_bus_id": 1, "pci_device_id": 0, "pci_domain_id": 0}
    answers = dict.fromkeys(_NO_OPS.split()) | dict.fromkeys(_ZEROS.split(), 0)
    answers |= {
        "is_available": True,
        "device_count": 1,
        "mem_get_info": (figures["total_memory"],) * 2,
        "get_memory_info": (figures["total_memory"],) * 2,
        "memory_stats": collections.defaultdict(int),
        "memory_summary": "",
        "get_device_properties": types.SimpleNamespace(**figures),
        "get_rng_state": torch.get_rng_state(),
        "get_rng_state_all": [],
        "graph_pool_handle": (0, 0),
    }
    for name, function in list(vars(cuda).items()):
        if type(function) is types.FunctionType and name in cuda.__all__ and name not in answers:
            patches.wrap(cuda, name, _explaining_failure)
    real_bf16 = cuda.is_bf16_supported
    for name in filter(vars(cuda).__contains__, answers):
        patches.set(cuda, name, _always(answers[name]))
    patches.set(cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation or real_bf16(False))
    for name in _INERT.split():
        patches.set(cuda, name, type(name, (_Inert,), {"device": torch.device("cuda", 0)}))
    patches.set(cuda, "use_mem_pool", _use_mem_pool)
    for name in ("Stream", "Event"):
        patches.make_instead(torch, name, getattr(cuda, name))
    stream = cuda.Stream()
    for name in ("current_stream", "default_stream"):
        patches.set(cuda, name, _always(stream))
    _patch_graphs(cuda, patches)
    if has_results:
        cuda.CUDAGraph.replay = _refuse_replay
    for name in ("range_push", "range_pop", "mark"):
        patches.set(cuda.nvtx, name, _always(None))
    patches.set(torch._C, "_cuda_getCurrentRawStream", _always(0))
    patches.set(torch._C, "_cuda_cudaCachingAllocator_is_enabled", _always(True))

    general = answers | {"current_accelerator": torch.device("cuda"), "current_stream": stream}
    general |= {"current_device_index": 0, "set_device_index": None}
    for name in filter(vars(torch.accelerator).__contains__, general):
        patches.set(torch.accelerator, name, _always(general[name]))
    patches.set(torch.accelerator, "device_index", cuda.device)
    patches.set(torch.version, "cuda", torch.version.cuda or "12.9")


def _explaining_failure(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (RuntimeError, AttributeError, AssertionError) as error:  # the last two, where torch has no CUDA in it
        raise NeedsGpuError.of(f"torch.cuda.{function.__name__}", error) from error


def _refuse_replay(graph: Any) -> None:
    raise NeedsGpuError.of("Replaying a CUDA graph")


def _patch_graphs(cuda: Any, patches: Patches) -> None:
    """What is captured runs once, there and then, and a replay does nothing."""
    capturing: list[None] = []

    class Capture(_Inert):
        def __enter__(self) -> None:
            capturing.append(None)

        def __exit__(self, *error: object) -> None:
            capturing.pop()

    cuda.CUDAGraph.capture_begin = lambda *args, **kwargs: capturing.append(None)
    cuda.CUDAGraph.capture_end = lambda graph: capturing.pop()
    for owner in (cuda, cuda.graphs):
        patches.set(owner, "graph", Capture)
        patches.set(owner, "CUDAGraph", cuda.CUDAGraph)
        patches.set(owner, "is_current_stream_capturing", lambda: bool(capturing))
        patches.set(owner, "make_graphed_callables", lambda callables, *args, **kwargs: callables)
