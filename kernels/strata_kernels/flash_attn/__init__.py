"""FlashAttention-2's functions over the shipped attention, and the calls that put it in other libraries' places."""

from strata_kernels.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from strata_kernels.flash_attn.for_torch import replace_sdpa, restore_sdpa
from strata_kernels.flash_attn.for_transformers import register_with_transformers
from strata_kernels.flash_attn.standing_in import install

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
    "register_with_transformers",
    "replace_sdpa",
    "restore_sdpa",
]
