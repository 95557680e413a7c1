"""Sends `scaled_dot_product_attention` to the shipped attention where torch's own choice would be worse."""

from collections.abc import Callable
from typing import Any

import torch

from strata_kernels.flash_attn.any_width import attend_any_width
from strata_kernels.interop.attention_choice import choose_kernel, enabled_kernels, features_of
from strata_kernels.interop.patches import Patches
from strata_kernels.ops import _wheel
from strata_kernels.ops._attention.attending import HEADS_FIRST, HEADS_LAST, broadcasts
from strata_kernels.ops._attention.pattern import Pattern
from strata_kernels.ops._attention.planning import HEAD_DIMS
from strata_kernels.ops._torch_op import wants_gradient

_OP = "scaled_dot_product_attention"
_patches = Patches()
# Dynamo cannot trace these. They are marked here, since that imports it, which a fake GPU must come before.
torch.compiler.assume_constant_result(enabled_kernels)
torch.compiler.assume_constant_result(features_of)


def replace_sdpa() -> None:
    """Takes over `torch.nn.functional.scaled_dot_product_attention` for fp16 and bf16, until `restore_sdpa`.

    It does so where torch would hold all the scores in memory, and on Turing, where this attention is faster. Every
    other call goes to torch.
    """
    restore_sdpa()
    _wheel.cache()  # a missing wheel is an error now, and not in the middle of a run
    _patches.set(torch.nn.functional, _OP, _in_front_of(getattr(torch.nn.functional, _OP)))


def restore_sdpa() -> None:
    """Undoes `replace_sdpa`."""
    _patches.undo()


def _in_front_of(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def scaled_dot_product_attention(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        tensors = [query, key, value, *([] if attn_mask is None else [attn_mask])]
        if _are_plain(tensors):
            q, k, v, mask = [_as_autocast(each) for each in (query, key, value, attn_mask)]
            if _can_take(q, k, v, mask, dropout_p, is_causal, enable_gqa):
                number = _arch_number(q.device)
                theirs = choose_kernel(number, q, k, v, mask, dropout_p, is_causal, enable_gqa)
                if theirs == "math" or (theirs == "efficient" and _is_turing(number)):
                    return _attend(q, k, v, mask, dropout_p, is_causal, scale, is_contiguous=theirs == "math")
        return original(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    return scaled_dot_product_attention


def _are_plain(tensors: list[Any]) -> bool:
    """Subclasses, functorch's transforms and forward-mode gradients need torch's own rules."""
    if not torch.compiler.is_compiling() and (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    ):
        return False
    if any([type(each) not in (torch.Tensor, torch.nn.Parameter) or each.is_nested for each in tensors]):  # noqa: C419
        return False
    is_on_one_gpu = all([each.device == tensors[0].device for each in tensors]) and tensors[0].is_cuda  # noqa: C419
    enabled = enabled_kernels()
    allows_ours = "flash" in enabled or "efficient" in enabled  # or it has asked for another by name
    return bool(is_on_one_gpu and allows_ours and not torch.jit.is_tracing())


def _as_autocast(tensor: Any) -> Any:
    is_cast = tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype("cuda")) if is_cast and torch.is_autocast_enabled("cuda") else tensor


def _can_take(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, dropout: float, is_causal: bool, is_grouped: bool
) -> bool:
    if q.dtype not in _wheel.TYPE_NAMES or not q.dtype == k.dtype == v.dtype or not q.dim() == k.dim() == v.dim() == 4:
        return False
    if len(q) != len(k) or k.shape[:3] != v.shape[:3] or q.shape[3] != k.shape[3] or not (q.numel() and v.numel()):
        return False
    has_heads = q.shape[1] % k.shape[1] == 0 if is_grouped else k.shape[1] in (1, q.shape[1])
    if not has_heads or max(q.shape[3], v.shape[3]) > HEAD_DIMS[-1] or not 0 <= dropout < 1:
        return False
    if mask is None:
        return True
    is_usable = mask.dtype in (torch.bool, q.dtype) and broadcasts(mask, (*q.shape[:3], k.shape[2]))
    return bool(is_usable and not is_causal and not wants_gradient(_OP, None, mask))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _arch_number(device: torch.device) -> int:
    return _wheel.cache().selection(device).cell.arch.number


def _is_turing(number: int) -> bool:
    features = features_of(number)
    return "ldmatrix" in features and "cp-async" not in features


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    *,
    is_contiguous: bool,
) -> torch.Tensor:
    """The result lies in memory as torch's would, since callers take views of it."""
    pattern = Pattern(None, None, None, False, 0, scale, mask=mask, dropout=float(dropout))
    if is_causal:
        k, v, pattern = causal_from_top_left(q, k, v, pattern)
    if is_contiguous:
        return attend_any_width(_OP, HEADS_FIRST, q, k, v, pattern)[0].contiguous()
    out, _ = attend_any_width(_OP, HEADS_LAST, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), pattern)
    return out.transpose(1, 2)


def causal_from_top_left(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, pattern: Pattern
) -> tuple[torch.Tensor, torch.Tensor, Pattern]:
    """torch gives the first query the first key for its own. The tensors are (batch, heads, length, dim)."""
    queries = q.shape[2]
    if k.shape[2] <= queries:
        return k, v, pattern._replace(ahead=queries - k.shape[2])
    return k[:, :, :queries], v[:, :, :queries], pattern._replace(causal=True)
