"""What `flash_attn_with_kvcache` does before it attends: it turns the new keys, and writes them to the cache."""

from typing import NamedTuple

import torch

from strata_kernels.errors import LaunchError
from strata_kernels.flash_attn.rotary import rotated
from strata_kernels.ops._checks import check_form, check_tensors


class KvCache(NamedTuple):
    keys: torch.Tensor
    values: torch.Tensor
    lengths: torch.Tensor | None
    table: torch.Tensor | None  # a cache that is indexed by batch is a paged one, with one block for each sequence

    @staticmethod
    def of(
        op: str,
        q: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        lengths: int | torch.Tensor | None,
        rows: torch.Tensor | None,
        table: torch.Tensor | None,
    ) -> "KvCache":
        if isinstance(lengths, int):
            lengths = torch.full((len(q),), lengths, dtype=torch.int32, device=q.device)
        check_tensors(op, q=q, k_cache=keys, v_cache=values, cache_seqlens=lengths, cache_batch_idx=rows)
        if q.dim() != 4 or keys.dim() != 4:
            raise LaunchError(f"{op}: q has shape {tuple(q.shape)} and k_cache {tuple(keys.shape)}. Both need 4 axes.")
        check_form(op, "k_cache", keys, q.dtype, (*keys.shape[:3], q.shape[3]))
        check_form(op, "v_cache", values, q.dtype, keys.shape)
        check_form(op, "cache_seqlens", lengths, torch.int32, (len(q),))
        check_form(op, "cache_batch_idx", rows, torch.int32, (len(q),))
        if rows is not None and table is not None:
            raise LaunchError(f"{op}: cache_batch_idx and block_table both say where a sequence is. Pass only one.")
        if rows is not None or table is not None:
            return KvCache(keys, values, lengths, table if rows is None else rows[:, None])
        return KvCache(keys[: len(q)], values[: len(q)], lengths, None)

    def check_new(self, op: str, k: torch.Tensor, v: torch.Tensor) -> None:
        assert self.lengths is not None
        check_tensors(op, k_cache=self.keys, k=k, v=v)
        check_form(op, "k", k, self.keys.dtype, (len(self.lengths), *k.shape[1:2], *self.keys.shape[2:]))
        check_form(op, "v", v, self.keys.dtype, k.shape)

    def places(self, count: int) -> torch.Tensor:
        """Of each sequence's next keys."""
        assert self.lengths is not None
        return self.lengths[:, None] + torch.arange(count, device=self.lengths.device)

    def append(self, k: torch.Tensor, v: torch.Tensor) -> None:
        places = self.places(k.shape[1])
        if self.table is None:
            blocks = torch.arange(len(k), device=k.device)[:, None]
        else:
            size = self.keys.shape[1]
            blocks = self.table.gather(1, places // size)
            places = places % size
        with torch.no_grad():
            self.keys[blocks, places] = k
            self.values[blocks, places] = v


class Rotation(NamedTuple):
    cos: torch.Tensor
    sin: torch.Tensor
    is_interleaved: bool

    @staticmethod
    def of(
        op: str, q: torch.Tensor, cos: torch.Tensor | None, sin: torch.Tensor | None, is_interleaved: bool
    ) -> "Rotation | None":
        if cos is None and sin is None:
            return None
        if cos is None or sin is None or cos.dim() != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > q.shape[-1]:
            raise LaunchError(f"{op}: rotary_cos and rotary_sin must both be (positions, at most half the head dim).")
        return Rotation(cos, sin, is_interleaved)

    def turn(self, x: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        return rotated(x, self.cos[places], self.sin[places], self.is_interleaved)
