"""Has torch.compile generate a GPU's code for tensors that are kept on the CPU, and lets that code run on them."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental import proxy_tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from strata_kernels.interop.fake_gpu.accelerator import cuda_as_accelerator, lend_device_guard
from strata_kernels.interop.fake_gpu.attention import choose_attention_as
from strata_kernels.interop.fake_gpu.errors import NeedsGpuError
from strata_kernels.interop.fake_gpu.tensors import GPU, CpuAsCuda, is_meant_for_gpu, mark, on_cpu, zeros
from strata_kernels.interop.patches import Patches
from strata_kernels.runtime.driver import Device


def compile_for_gpu(card: Device, mode: CpuAsCuda, patches: Patches, *, has_results: bool) -> None:
    _hide_from_dynamo(mode, patches)
    _fake_as_on_gpu(mode, patches)
    lend_device_guard()
    _compute_constants_on_cpu(patches)
    choose_attention_as(card, patches)
    patches.wrap(torch.autograd, "_engine_run_backward", _trace_backward)
    guards = torch._C._dynamo.guards
    patches.set(guards, "_empty_strided_cuda", zeros)
    patches.after_import("torch._inductor.compile_fx", lambda module: _patch_inductor(module, mode, patches))
    patches.after_import("torch._dynamo.variables.optimizer", lambda module: _place_optimizers(module, patches))
    if has_results:  # a simulator's times say nothing, and where all are equal, a kernel's first config wins
        patches.after_import(
            "torch._inductor.runtime.triton_heuristics",
            lambda module: patches.set(module.CachingAutotuner, "bench", lambda *args, **kwargs: 1.0),
        )
    else:  # the CPU's ops may lay their results out otherwise, which matters only to a kernel that runs
        for check in ("assert_size_stride", "assert_alignment"):
            patches.set(guards, check, lambda *args: True)


def _hide_from_dynamo(mode: CpuAsCuda, patches: Patches) -> None:
    """Dynamo would trace the mode into the graph, and guard on it."""
    from torch._dynamo import convert_frame, eval_frame
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    patches.wrap(convert_frame, "_compile", mode.unseen)
    patches.set(torch._C._dynamo.guards.RootGuardManager, "add_torch_function_mode_stack_guard", lambda *args: None)
    never = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    eval_frame.set_code_exec_strategy(CpuAsCuda.__torch_function__.__code__, never)


def _fake_as_on_gpu(mode: CpuAsCuda, patches: Patches) -> None:
    from torch._subclasses import fake_tensor, meta_utils

    def from_real(original: Any, converter: Any, fake_mode: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        # Of the tensors that were made out of sight, Dynamo's own are scalars or have no source.
        with mode.suspended():
            if kwargs.get("source") and tensor.dim():
                mark([tensor, tensor.grad if tensor.is_leaf else None], True)
            return original(converter, fake_mode, tensor, *args, **kwargs)

    def describe(original: Any, describer: Any, tensor: Any, **options: Any) -> Any:
        described = original(describer, tensor, **options)
        is_moved = not isinstance(tensor, fake_tensor.FakeTensor) and is_meant_for_gpu(tensor)
        return dataclasses.replace(described, device=GPU) if is_moved else described

    patches.wrap(fake_tensor.FakeTensorConverter, "from_real_tensor", from_real)
    patches.wrap(meta_utils.MetaTensorDescriber, "describe_tensor", describe)
    patches.set(fake_tensor, "init_gpu_context", lambda device: None)
    patches.set(fake_tensor.FakeTensorMode, "avoid_device_init", True)


class _OnCpu(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_for_gpu = any(isinstance(each, torch.device) and each.type == "cuda" for each in tree_leaves((args, kwargs)))
        args, kwargs = tree_map_only(torch.device, on_cpu, (args, kwargs or {}))
        result = function(*args, **kwargs)
        if is_for_gpu and function is torch.Tensor.to:
            return mark(result.clone(), True)
        return result


def _compute_constants_on_cpu(patches: Patches) -> None:
    """Constants are the only real tensors that torch.compile puts on the device. Here they stay on the CPU, marked."""

    def on_the_cpu(original: Any, *args: Any, **kwargs: Any) -> Any:
        with _OnCpu():
            return original(*args, **kwargs)

    @contextlib.contextmanager
    def really(original: Any) -> Iterator[Any]:
        with original() as fake_mode, _OnCpu():
            yield fake_mode

    patches.wrap(proxy_tensor, "unset_fake_temporarily", really)
    patches.after_import(
        "torch._inductor.fx_passes.joint_graph",
        lambda module: patches.wrap(module.UniformValueConstantFolder, "run", on_the_cpu),
    )
    patches.after_import(
        "torch._inductor.graph", lambda module: patches.wrap(module.GraphLowering, "constant_name", on_the_cpu)
    )


def _trace_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
    with cuda_as_accelerator() if torch._guards.TracingContext.try_get() else contextlib.nullcontext():
        return original(*args, **kwargs)


def _place_optimizers(module: Any, patches: Patches) -> None:
    """Dynamo does not trace these. It runs them on the real tensors, and what they find decides the step's graph."""

    def where_they_are_meant(original: Any, *args: Any, **kwargs: Any) -> Any:
        with CpuAsCuda(has_results=True):
            return original(*args, **kwargs)

    def call_method(original: Any, variable: Any, translator: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, variable, translator, name, *args, **kwargs)
        return where_they_are_meant(call) if name == "_init_group" else call()

    patches.wrap(module.OptimizerVariable, "_set_capturable", where_they_are_meant)
    patches.wrap(module.OptimizerVariable, "call_method", call_method)


def _patch_inductor(compile_fx: Any, mode: CpuAsCuda, patches: Patches) -> None:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NeedsGpuError.of("Inductor's benchmarking", "max-autotune asks for it")

    # From torch 2.9. It runs with the first backward pass, outside Dynamo.
    if hasattr(compile_fx, "compile_fx_backward"):
        patches.wrap(compile_fx, "compile_fx_backward", mode.unseen)
    patches.set(compile_fx.config._config["shape_padding"], "default", False)  # a benchmark would choose it
    patches.set(compile_fx, "cudagraphify", lambda model, *args, **kwargs: model)
    patches.set(sys.modules["torch._inductor.runtime.benchmarking"].Benchmarker, "benchmark", refuse)
    patches.after_import(
        "torch._inductor.select_algorithm",
        lambda module: patches.set(module.AlgorithmSelectorCache, "make_benchmark_fn", refuse),
    )
