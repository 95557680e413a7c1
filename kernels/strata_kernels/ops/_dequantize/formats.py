"""The GGUF types that are built, and the checks on a weight of one."""

import enum
from typing import NamedTuple

import torch

from strata_kernels.errors import LaunchError, UnsupportedError
from strata_kernels.ops._checks import check_form


class GgufFormat(NamedTuple):
    number: int  # in formats.cuh
    weights: int  # in a block
    size: int  # of a block, in bytes
    alignment: int


FORMATS = {
    "Q8_0": GgufFormat(0, 32, 34, 2),
    "Q4_K": GgufFormat(1, 256, 144, 16),
    "Q4_0": GgufFormat(2, 32, 18, 2),
    "Q5_K": GgufFormat(3, 256, 176, 16),
    "Q6_K": GgufFormat(4, 256, 210, 2),
    "IQ3_S": GgufFormat(5, 256, 110, 2),
    "IQ3_XXS": GgufFormat(6, 256, 98, 2),
}


def format_name(op: str, quant_type: str | enum.Enum) -> str:
    name = quant_type.name if isinstance(quant_type, enum.Enum) else quant_type
    if not isinstance(name, str) or name not in FORMATS:
        raise UnsupportedError(f"{op}: quant_type is {name!r}. Those built are {', '.join(FORMATS)}.")
    return name


def check_weight(op: str, x: torch.Tensor, weight: torch.Tensor, name: str) -> None:
    block = FORMATS[name]
    if x.dim() < 1 or weight.dim() != 2 or x.shape[-1] % block.weights or x.shape[-1] >= 2**31:
        raise LaunchError(
            f"{op}: x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}. They must be (..., K) and "
            f"(N, bytes of a row), with K below 2**31 and a multiple of {block.weights} for {name}."
        )
    check_form(op, "weight", weight, torch.uint8, (weight.shape[0], x.shape[-1] // block.weights * block.size))


def check_rows(op: str, weight: torch.Tensor, name: str) -> None:
    alignment = FORMATS[name].alignment
    if weight.numel() and (weight.stride(1) != 1 or (weight.data_ptr() | weight.stride(0)) % alignment):
        raise LaunchError(
            f"{op}: each row of a {name} weight must be dense and start at a multiple of {alignment} bytes. "
            "Copy it once, as you load it: weight.clone(memory_format=torch.contiguous_format)."
        )
