"""Lets a torch program that asks for `cuda` run with no GPU: tensors live on the CPU, and say they are on GPU 0.

Device properties come from `strata_kernels.interop.device_queries`.
"""

import contextlib
import functools
import threading
import types
from collections.abc import Callable
from typing import Any

from strata_kernels.interop.patches import Patches, check_release

_MEMORY = 16 * 1024**3
_NO_OPS = """
    init _lazy_init set_device synchronize empty_cache reset_peak_memory_stats reset_max_memory_allocated set_stream
    manual_seed manual_seed_all set_rng_state set_rng_state_all set_per_process_memory_fraction ipc_collect
"""
_ZEROS = (
    "current_device memory_allocated max_memory_allocated memory_reserved max_memory_reserved _maybe_exchange_device"
)


class _Inert(contextlib.nullcontext[Any]):
    """A stream, an event or a device guard. Work on the CPU is already in order."""

    cuda_stream = idx = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: {"elapsed_time": 1.0, "query": True, "record_event": self}.get(name)


def pretend_cuda(torch: Any) -> Patches:
    check_release(torch)
    patches = Patches()
    _patch_cuda_module(torch, patches)
    _patch_device_arguments(torch, patches)
    mode = _make_mode(torch)
    mode.__enter__()
    patches.on_undo(lambda: mode.__exit__(None, None, None))

    # A mode belongs to one thread, and is switched off while it handles the call to `backward`.
    def within_mode(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with mode:
                return function(*args, **kwargs)

        return call

    for owner, name in ((torch.autograd, "_engine_run_backward"), (threading.Thread, "_bootstrap_inner")):
        patches.set(owner, name, within_mode(getattr(owner, name)))
    return patches


def _on_cpu(torch: Any, device: Any) -> Any:
    is_cuda = type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
    return torch.device("cpu") if is_cuda else device


def _make_mode(torch: Any) -> Any:
    tensor, gpu = torch.Tensor, torch.device("cuda", 0)
    claims = {
        tensor.device.__get__: gpu,
        tensor.is_cuda.__get__: True,
        tensor.is_cpu.__get__: False,
        tensor.get_device: 0,
    }

    def handle(self: Any, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in claims and args[0].is_cpu:
            return claims[function]
        if function in (tensor.cuda, tensor.pin_memory):
            return args[0]
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        if function is tensor.to and len(args) > 1:
            args = (args[0], _on_cpu(torch, args[1]), *args[2:])
        if "device" in kwargs and function is not torch._C._nn._parse_to:
            kwargs["device"] = _on_cpu(torch, kwargs["device"])
        return function(*args, **kwargs)

    return type("CpuAsCuda", (torch.overrides.TorchFunctionMode,), {"__torch_function__": handle})()


def _patch_cuda_module(torch: Any, patches: Patches) -> None:
    def always(value: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: value

    others = {
        "total_memory": _MEMORY,
        "warp_size": 32,
        "max_threads_per_multi_processor": 1024,
        "L2_cache_size": 1 << 22,
    }
    answers = dict.fromkeys(_NO_OPS.split()) | dict.fromkeys(_ZEROS.split(), 0)
    answers |= {
        "is_available": True,
        "device_count": 1,
        "is_current_stream_capturing": False,
        "mem_get_info": (_MEMORY, _MEMORY),
        "get_device_properties": types.SimpleNamespace(regs_per_multiprocessor=65536, **others),
        "get_rng_state": torch.get_rng_state(),
        "get_rng_state_all": [],
    }
    real_bf16 = torch.cuda.is_bf16_supported
    for name, value in answers.items():
        patches.set(torch.cuda, name, always(value))
    patches.set(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation or real_bf16(False)
    )
    for name in ("device", "device_of", "stream", "Stream", "Event", "current_stream", "default_stream"):
        patches.set(torch.cuda, name, type(name, (_Inert,), {}))
    for name in ("range_push", "range_pop", "mark"):
        patches.set(torch.cuda.nvtx, name, always(None))
    patches.set(torch._C, "_cuda_getCurrentRawStream", always(0))
    general = answers | {
        "current_accelerator": torch.device("cuda"),
        "current_device_index": 0,
        "set_device_index": None,
    }
    for name in filter(vars(torch.accelerator).__contains__, general):
        patches.set(torch.accelerator, name, always(general[name]))
    for name in filter(vars(torch.accelerator).__contains__, ("device_index", "current_stream")):
        patches.set(torch.accelerator, name, type(name, (_Inert,), {}))
    patches.set(torch.version, "cuda", torch.version.cuda or "12.9")


def _patch_device_arguments(torch: Any, patches: Patches) -> None:
    """These take a device, and no mode sees them."""
    from torch.utils._device import DeviceContext

    def redirect(owner: Any, keyword: str, convert: Callable[[Any], Any]) -> None:
        original = owner.__init__

        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            device = args[0] if args else kwargs.pop(keyword)
            original(self, convert(device), *args[1:], **kwargs)

        patches.set(owner, "__init__", init)

    redirect(DeviceContext, "device", lambda device: _on_cpu(torch, device))
    redirect(torch.autocast, "device_type", lambda kind: "cpu" if kind == "cuda" else kind)
    patches.on_undo(functools.partial(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu")))
    torch.set_autocast_dtype("cpu", torch.float16)  # CUDA's default

    generator = torch.Generator

    class AnyGenerator(type):
        def __call__(cls, device: Any = "cpu") -> Any:
            return generator(_on_cpu(torch, device))

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, generator)

    patches.set(torch, "Generator", AnyGenerator("Generator", (), {}))
