"""The shipped kernels, as functions on torch tensors in fp16 or bf16.

Each is imported on first use: the build reads the kernels with no torch, and a launch runs the wrappers with no Triton.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from strata_kernels.ops._attention.wrapper import attention, packed_attention, paged_attention
    from strata_kernels.ops._conv2d.wrapper import conv2d
    from strata_kernels.ops._dequantize.wrapper import dequantize
    from strata_kernels.ops._group_norm.wrapper import group_norm, group_norm_workspace_size
    from strata_kernels.ops._int8_linear.wrapper import int8_linear, int8_linear_workspace_size
    from strata_kernels.ops._linear.wrapper import linear, linear_workspace_size
    from strata_kernels.ops._nvfp4_linear.wrapper import nvfp4_linear, nvfp4_linear_workspace_size
    from strata_kernels.ops._quant_linear.wrapper import quant_linear, quant_linear_workspace_size
    from strata_kernels.ops._quant_matvec.wrapper import quant_matvec
    from strata_kernels.ops._rms_norm.wrapper import rms_norm

__all__ = [
    "attention",
    "conv2d",
    "dequantize",
    "group_norm",
    "group_norm_workspace_size",
    "int8_linear",
    "int8_linear_workspace_size",
    "linear",
    "linear_workspace_size",
    "nvfp4_linear",
    "nvfp4_linear_workspace_size",
    "packed_attention",
    "paged_attention",
    "quant_linear",
    "quant_linear_workspace_size",
    "quant_matvec",
    "rms_norm",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    folder = name.removesuffix("_workspace_size").removeprefix("packed_").removeprefix("paged_")
    globals()[name] = getattr(importlib.import_module(f"{__name__}._{folder}.wrapper"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
