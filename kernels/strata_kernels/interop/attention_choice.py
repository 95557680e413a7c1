"""Which kernel torch gives `scaled_dot_product_attention` on an arch. torch's own choice asks the driver.

Where a rule is in doubt, it passes to a kernel that takes more, since a graph is shipped with the choice in it.
"""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from strata_matrix import arch_for


def enabled_kernels() -> tuple[str, ...]:
    """The fused ones that the program has not switched off."""
    flags = torch.backends.cuda
    switches = {
        "cudnn": flags.cudnn_sdp_enabled,
        "flash": flags.flash_sdp_enabled,
        "efficient": flags.mem_efficient_sdp_enabled,
    }
    return tuple(name for name, is_on in switches.items() if is_on())


def features_of(number: int) -> tuple[str, ...]:
    arch = arch_for(number)
    return tuple(arch.features) if arch else ()


def choose_kernel(
    number: int, query: Any, key: Any, value: Any, mask: Any, dropout: float, is_causal: bool, is_grouped: bool
) -> str:
    """One of "cudnn", "flash", "efficient" and "math"."""
    enabled = enabled_kernels()
    features = features_of(number)
    tensors = (query, key, value)
    is_dense = all(each.dim() == 4 and guard_or_false(each.stride(-1) == 1) for each in tensors)
    if not is_dense or not guard_or_false(query.size(0) == key.size(0)) or (mask is not None and mask.requires_grad):
        return "math"
    width = int(query.size(-1))
    same_heads = guard_or_false(query.size(1) == key.size(1))
    is_half = query.dtype == torch.float16 or (query.dtype == torch.bfloat16 and "bf16" in features)
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if is_half and "cp-async" in features and (same_heads or is_grouped) and width == int(value.size(-1)):
        prefers_cudnn = ("wgmma" in features or "tcgen05" in features) and "cudnn" in enabled
        widest = 256 if "wgmma" in features and not trains else 128
        if prefers_cudnn and width % 8 == 0 and width <= widest and not dropout and guard_or_false(key.size(2) != 1):
            return "cudnn"
        is_square = not is_causal or guard_or_false(query.size(2) == key.size(2))
        if "flash" in enabled and mask is None and is_square and width <= (192 if trains else 256):
            return "flash"
    alignment = 8 if is_half and "mma" in features else 4 if "tf32" in features else 1
    is_aligned = width % alignment == 0 and int(value.size(-1)) % alignment == 0
    takes_type = is_half or query.dtype == torch.float32
    takes_mask = mask is None or guard_or_false(mask.stride(-1) == 1)
    is_efficient = "efficient" in enabled and same_heads and is_aligned and takes_type and takes_mask
    return "efficient" if is_efficient else "math"
