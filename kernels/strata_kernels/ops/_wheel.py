"""The wrappers' one way to the installed wheel: its kernels, and the configs that the build chose for them."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

import strata_kernels
from strata_kernels.errors import MissError, UnsupportedError
from strata_kernels.format.entries import LeftOut, Variant, label, same, show_values
from strata_kernels.runtime.discovery import SHIPPED

Config = Mapping[str, Any]

# The device type that kernels run on. The kernel tests change it to interpret their source on the CPU.
DEVICE_TYPE = "cuda"
TYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def cache() -> "strata_kernels.Cache":
    return strata_kernels.load(SHIPPED)


@functools.cache
def sm_count(device: torch.device) -> int:
    return cache().selection(device).device.sm_count


@functools.cache
def null(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """What stands for an absent tensor in a launch. It owns no memory."""
    return torch.empty(0, dtype=dtype, device=device)


@functools.cache
def built(kernel: str, dtype: torch.dtype, device: torch.device, **constants: Any) -> tuple[Variant, ...]:
    """A kernel's variants for a dtype and these constants, those for aligned tensors first. There may be none."""
    rows = cache().selection(device).manifest.variants(kernel)
    return tuple(sorted((row for row in rows if _fits(row, dtype, constants)), key=lambda variant: variant.general))


@functools.cache
def variants(kernel: str, dtype: torch.dtype, device: torch.device, **constants: Any) -> tuple[Variant, ...]:
    """As `built`, but having none is an error, with the manifest's reason."""
    if found := built(kernel, dtype, device, **constants):
        return found
    manifest = cache().selection(device).manifest
    reasons = [row.reason for row in manifest.left_out(kernel) if _fits(row, dtype, constants)]
    raise UnsupportedError(
        f"{label(kernel, {'T': TYPE_NAMES[dtype], **constants})} is not built for {manifest.cell.arch}: "
        f"{reasons[0] if reasons else 'the wheel has no such variant.'}"
    )


def _fits(row: Variant | LeftOut, dtype: torch.dtype, constants: Config) -> bool:
    typed = TYPE_NAMES[dtype] in str(row.signature["out"])
    return typed and all(same(row.constants[name], value) for name, value in constants.items())


def with_config(candidates: tuple[Variant, ...], config: Config | None, device: torch.device) -> Variant:
    """The first of these variants that agrees with every entry of a forced config, if there is one."""
    if not config:
        return candidates[0]
    for variant in candidates:
        meta = variant.meta
        if all(name in meta and same(meta[name], value) for name, value in config.items()):
            return variant
    held = "\n  ".join(dict.fromkeys(show_values(variant.constants | variant.config) for variant in candidates))
    raise MissError(
        f"{candidates[0].kernel} has no config ({show_values(dict(config))}) for this call in the "
        f"{cache().selection(device).cell} wheel. Leave config= out, or give one of these:\n  {held}"
    )


def launch_keywords(constants: Config, config: Config | None) -> dict[str, Any]:
    return {**constants, "config": dict(config)} if config else {**constants}


def optional(vector: torch.Tensor | None, dtype: torch.dtype, device: torch.device) -> tuple[torch.Tensor, int]:
    """A vector and its step, as kernels take one that may be absent: the step is then negative."""
    return (null(dtype, device), -1) if vector is None else (vector, vector.stride(0))
