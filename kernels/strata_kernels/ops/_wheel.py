"""The wrappers' one way to the installed wheel: its kernels, and the configs that the build chose for them."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

import strata_kernels
from strata_kernels.discovery import SHIPPED
from strata_kernels.entries import LeftOut, Variant, same, show_values
from strata_kernels.errors import MissError, UnsupportedError

Config = Mapping[str, Any]

# The device type that kernels run on. The kernel tests change it to run their source on the CPU.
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
def variants(kernel: str, dtype: torch.dtype, device: torch.device, **constants: Any) -> tuple[Variant, ...]:
    """A kernel's variants for a dtype and these constants, those for aligned tensors first."""
    manifest = cache().selection(device).manifest

    def fits(row: Variant | LeftOut) -> bool:
        typed = str(row.signature["out"]).partition(":")[0] == f"*{TYPE_NAMES[dtype]}"
        return typed and all(same(row.constants[name], value) for name, value in constants.items())

    if found := sorted(filter(fits, manifest.variants(kernel)), key=lambda variant: variant.general):
        return tuple(found)
    reason = next((row.reason for row in manifest.left_out(kernel) if fits(row)), "the wheel has no such variant.")
    wanted = show_values({"T": TYPE_NAMES[dtype], **constants})
    raise UnsupportedError(f"{kernel}[{wanted}] is not built for {manifest.cell.arch}: {reason}")


def with_config(candidates: tuple[Variant, ...], config: Config, device: torch.device) -> Variant:
    """The first of these variants that agrees with every entry of a forced config."""
    for variant in candidates:
        if all(name in variant.settings and same(variant.settings[name], value) for name, value in config.items()):
            return variant
    held = "\n  ".join(dict.fromkeys(show_values(variant.config) for variant in candidates))
    raise MissError(
        f"{candidates[0].kernel} has no config ({show_values(dict(config))}) for this call in the "
        f"{cache().selection(device).cell} wheel. Leave config= out, or give one of these:\n  {held}"
    )
