"""Keeps `cuda` tensors on the CPU. torch.compile and custom ops need to know which those are, so they are marked."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._pytree import tree_leaves, tree_map_only

from strata_kernels.format.signature import Arguments
from strata_kernels.interop.fake_gpu.errors import NeedsGpuError
from strata_kernels.interop.patches import Patches
from strata_kernels.interop.thread_flags import ThreadFlag

GPU = torch.device("cuda", 0)
_CPU = torch.device("cpu")
_Tensor = torch.Tensor
MARK = "_strata_on_gpu"
_CLAIMS = {
    _Tensor.device.__get__: GPU,
    _Tensor.is_cuda.__get__: True,
    _Tensor.is_cpu.__get__: False,
    _Tensor.get_device: 0,
}
_MOVES = (_Tensor.to, _Tensor.type_as, _Tensor.cuda, _Tensor.cpu)
_SHARING = (torch.as_tensor, torch.asarray)  # on the CPU, their result is an array's own memory


def is_meant_for_gpu(tensor: Any) -> bool | None:
    """None if it was made out of our sight, as autograd's gradients are. Such a tensor passes for a GPU's."""
    return getattr(_memory_of(tensor), MARK, None) if tensor.is_cpu else False


def mark(value: Any, on_gpu: bool) -> Any:
    """The mark is on the storage, so views share it. One that is marked stays as it is."""
    for tensor in value if isinstance(value, tuple | list) else (value,):
        if isinstance(tensor, _Tensor) and tensor.is_cpu:
            vars(_memory_of(tensor)).setdefault(MARK, on_gpu)
    return value


def _memory_of(tensor: Any) -> Any:
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # it is sparse, or wraps others
        return tensor


def names_gpu(device: Any) -> bool | None:
    """None if this is no device."""
    if isinstance(device, _Tensor):
        return is_meant_for_gpu(device) is not False
    if isinstance(device, str | torch.device):
        return str(device).startswith("cuda")
    return True if type(device) is int else None


def on_cpu(device: Any) -> Any:
    return _CPU if not isinstance(device, _Tensor) and names_gpu(device) else device


class CpuAsCuda(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, *, has_results: bool) -> None:
        super().__init__()
        self._has_results = has_results
        self._suspension = ThreadFlag()

    @property
    def is_suspended(self) -> bool:
        return self._suspension.is_set

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Within the block, this thread sees torch's tensors as they are."""
        with self._suspension.set():
            stack = torch.overrides._get_current_function_mode_stack()
            _set_modes([mode for mode in stack if not isinstance(mode, CpuAsCuda)])
            try:
                yield
            finally:
                _set_modes(stack)

    def unseen(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.suspended():
            return function(*args, **kwargs)

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A mode belongs to one thread, and is off within any call that it handles, such as `backward`."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with contextlib.nullcontext() if self.is_suspended else self:
                return function(*args, **kwargs)

        return call

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function in _CLAIMS:
            return _CLAIMS[function] if self._claims_gpu(args[0]) else function(*args)
        if function is _Tensor.is_pinned:
            return is_meant_for_gpu(args[0]) is False
        if function is _Tensor.pin_memory or function is _Tensor.record_stream:
            return mark(args[0], False) if function is _Tensor.pin_memory else None
        if function is torch._C._nn._parse_to or function is torch.device:
            return function(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        with torch._C.DisableTorchFunction():
            wanted = _wanted_place(function, args, kwargs)
            inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, _Tensor)]
            on_gpu = any(is_meant_for_gpu(each) is not False for each in inputs) if wanted is None else wanted
        if function is _Tensor.cuda:
            function = _Tensor.to
            args = (args[0], _CPU)
            kwargs = {}
        if function is _Tensor.to and len(args) > 1:
            args = (args[0], on_cpu(args[1]), *args[2:])
        if wanted:
            kwargs |= {"device": _CPU} if "device" in kwargs or function in _device_constructors() else {}
        result = _call(function, args, kwargs, self._has_results) if on_gpu else function(*args, **kwargs)
        if self._has_results and wanted and function in _SHARING and not inputs:
            result = result.clone()
        if wanted is not None and inputs and result is inputs[0]:
            with torch._C.DisableTorchFunction():
                place = is_meant_for_gpu(result)
                if place is None:  # it passes for a GPU's. A recording leaves it where it is
                    place = True if self._has_results else wanted
                has_moved = result.is_cpu and place != wanted
            result = result.clone() if has_moved else result
        with torch._C.DisableTorchFunction():
            return mark(result, on_gpu) if inputs or wanted is not None else result

    def _claims_gpu(self, tensor: Any) -> bool:
        """In a recording, even one that the program left on the CPU does, since a workload may count on that.

        An empty one doesn't: libraries make one to ask for the default device.
        """
        is_lenient = not self._has_results and (tensor.is_nested or tensor.numel())
        return bool(tensor.is_cpu and (is_lenient or is_meant_for_gpu(tensor) is not False))


def _set_modes(modes: list[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def _wanted_place(function: Any, args: Any, kwargs: Arguments) -> bool | None:
    """Whether a call asks for its result on the GPU, or None if that follows from its tensors."""
    if function is _Tensor.cuda or function is _Tensor.cpu:
        return function is _Tensor.cuda
    if kwargs.get("device") is not None:
        return names_gpu(kwargs["device"])
    if function in _MOVES:
        return names_gpu(args[1]) if len(args) > 1 else None
    if function not in _device_constructors():
        return None
    defaults = [mode for mode in torch.overrides._get_current_function_mode_stack() if isinstance(mode, DeviceContext)]
    if defaults:
        return names_gpu(defaults[-1].device)
    return None if args and isinstance(args[0], _Tensor) else False


def _call(function: Any, args: Any, kwargs: Arguments, has_results: bool) -> Any:
    """Without results, an op that has only compiled CUDA code gives zeros, as a kernel that isn't run does."""
    try:
        if function is torch.nn.functional.scaled_dot_product_attention:  # the program may allow only a GPU's kernels
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
                return function(*args, **kwargs)
        return function(*args, **kwargs)
    except NotImplementedError as error:
        if "'CPU' backend" not in str(error):
            raise
        if has_results:
            raise NeedsGpuError.of(str(error).split("'")[1], "it has no CPU kernel") from error
        try:
            args, kwargs = tree_map_only(_Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            shapes = function(*args, **kwargs)
        except RuntimeError:
            raise NeedsGpuError.of(str(error).split("'")[1], "it has no CPU kernel and no fake one") from error
    return tree_map_only(_Tensor, lambda meta: zeros(meta.shape, meta.stride(), meta.dtype), shapes)


def zeros(shape: Any, strides: Any, dtype: Any) -> Any:
    with torch._C.DisableTorchFunction():
        tensor = torch.empty_strided(shape, strides, dtype=dtype)
        tensor.untyped_storage().fill_(0)
        return mark(tensor, True)


def keep_on_cpu(patches: Patches, *, has_results: bool) -> CpuAsCuda:
    mode = CpuAsCuda(has_results=has_results)
    for name in ("from_numpy", "frombuffer") if has_results else ():  # no mode sees these
        patches.wrap(torch, name, _made_on_cpu)
    mode.__enter__()
    patches.on_undo(
        lambda: _set_modes([m for m in torch.overrides._get_current_function_mode_stack() if m is not mode])
    )
    for owner, name in ((torch.autograd, "_engine_run_backward"), (threading.Thread, "_bootstrap_inner")):
        patches.set(owner, name, mode.around(getattr(owner, name)))
    _mirror_autocast(mode, patches)
    return mode


def _made_on_cpu(original: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        return mark(original(*args, **kwargs), False)


def _mirror_autocast(mode: CpuAsCuda, patches: Patches) -> None:
    """CUDA's autocast is on for those who ask, and the CPU's does the work."""

    def enter(original: Any, autocast: Any) -> Any:
        result = original(autocast)
        if autocast.device == "cuda" and not mode.is_suspended:
            is_on = autocast._enabled and autocast.fast_dtype != torch.float32
            autocast._on_cpu = torch.autocast("cpu", autocast.fast_dtype if is_on else None, is_on)
            original(autocast._on_cpu)
        return result

    def leave(original: Any, autocast: Any, *error: Any) -> Any:
        if inner := vars(autocast).pop("_on_cpu", None):
            original(inner, *error)
        return original(autocast, *error)

    patches.wrap(torch.autocast, "__enter__", enter)
    patches.wrap(torch.autocast, "__exit__", leave)
