"""The problems that ops.py times, each with its peers in torch."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from strata_kernels import ops
from strata_kernels.ops._dequantize.formats import FORMATS
from strata_kernels.ops._int8_linear import reference as int8
from strata_kernels.ops._nvfp4_linear import reference as nvfp4
from strata_kernels.ops._quant_matvec import reference as quant

Function = Callable[..., torch.Tensor]
BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}


class Case(NamedTuple):
    name: str
    inputs: tuple[torch.Tensor, ...]
    ours: Function
    peers: dict[str, Function]
    flops: float = 0  # 0 for a memory-bound case
    peer_inputs: tuple[torch.Tensor, ...] | None = None
    is_like_peers: bool = True  # False if they do only a part of the work, so that results cannot be compared


def randn(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def sdpa(backend: SDPBackend, causal: bool, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def attention_case(
    batch: int, heads: int, kv_heads: int, queries: int, keys: int, dim: int, causal: bool, dtype: torch.dtype
) -> Case:
    inputs = tuple(randn(batch, *shape, dim, dtype=dtype) for shape in ((heads, queries), *[(kv_heads, keys)] * 2))
    kind = "decode" if queries == 1 else "causal" if causal else "full"
    name = f"{kind} {batch} x {heads}/{kv_heads} x {keys} x {dim}" + (" bf16" if dtype == torch.bfloat16 else "")
    peers: dict[str, Function] = {key: functools.partial(sdpa, backend, causal) for key, backend in BACKENDS.items()}
    flops = 0 if queries == 1 else 4 * batch * heads * queries * keys * dim / (1 + causal)
    return Case(name, inputs, functools.partial(ops.attention, causal=causal), peers, flops)


def attention_cases() -> Iterator[Case]:
    yield attention_case(1, 16, 16, 2048, 2048, 128, True, torch.float16)
    yield attention_case(1, 16, 16, 2048, 2048, 128, True, torch.bfloat16)
    yield attention_case(1, 16, 16, 2048, 2048, 64, True, torch.float16)
    yield attention_case(1, 16, 16, 2048, 2048, 256, True, torch.float16)
    yield attention_case(2, 32, 8, 4096, 4096, 128, True, torch.float16)
    yield attention_case(2, 16, 16, 4096, 4096, 128, False, torch.float16)
    yield attention_case(1, 32, 8, 1, 32768, 128, False, torch.float16)
    yield attention_case(16, 32, 8, 1, 4096, 128, False, torch.float16)


def paged_attention_cases() -> Iterator[Case]:
    for batch, keys, size in ((16, 4096, 16), (16, 4096, 256), (1, 32768, 16), (64, 2048, 16)):
        dense = attention_case(batch, 32, 8, 1, keys, 128, False, torch.float16)
        name = f"{dense.name}, blocks of {size}"
        yield Case(name, paged(*dense.inputs, size), ops.paged_attention, dense.peers, 0, dense.inputs)


def paged(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, size: int) -> tuple[torch.Tensor, ...]:
    """The arguments of `paged_attention`, with the blocks in a random order."""
    batch, kv_heads, keys, dim = k.shape
    order = torch.randperm(batch * keys // size, device="cuda")
    caches = [dense.transpose(1, 2).reshape(-1, size, kv_heads, dim)[order].contiguous() for dense in (k, v)]
    return q, *caches, order.argsort().view(batch, -1).int(), torch.full((batch,), keys, device="cuda").int()


def linear_cases() -> Iterator[Case]:
    for rows, columns, dtype in (
        (4096, 4096, torch.float16),
        (4096, 4096, torch.bfloat16),
        (128, 4096, torch.float16),
        (1, 4096, torch.float16),
        (1, 14336, torch.float16),
    ):
        name = f"{rows} x {columns} x 4096" + (" bf16" if dtype == torch.bfloat16 else "")
        inputs = randn(rows, 4096, dtype=dtype), randn(columns, 4096, dtype=dtype)
        yield Case(name, inputs, ops.linear, {"cuBLAS": F.linear}, 2 * rows * columns * 4096 if rows > 1 else 0)


def rms_norm_cases() -> Iterator[Case]:
    for rows, columns in ((16384, 4096), (8192, 8192), (32768, 2048), (524288, 128)):
        inputs = randn(rows, columns), randn(columns)
        peers: dict[str, Function] = {"torch": lambda x, weight: F.rms_norm(x, weight.shape, weight)}
        yield Case(f"{rows} x {columns}", inputs, lambda x, weight: ops.rms_norm(x, weight.shape, weight), peers)


def gguf_case(op: Function, quant_type: str, tokens: int, rows: int, columns: int) -> Case:
    x = randn(tokens, columns)
    weight = quant.random_weight(256, columns, quant_type).cuda()
    dense = quant.dequantize(weight, quant_type).half().repeat(rows // 256, 1)
    name = f"{quant_type} {tokens} x {rows} x {columns}"
    inputs = (x, weight.repeat(rows // 256, 1))
    flops = 2 * tokens * rows * columns if tokens > 16 else 0
    return Case(
        name, inputs, functools.partial(op, quant_type=quant_type), {"cuBLAS fp16": F.linear}, flops, (x, dense)
    )


def quant_matvec_cases() -> Iterator[Case]:
    for quant_type in FORMATS:
        yield gguf_case(ops.quant_matvec, quant_type, 1, 14336, 4096)
    for shape in ((1, 4096, 4096), (1, 28672, 8192), (8, 14336, 4096)):
        yield gguf_case(ops.quant_matvec, "Q4_K", *shape)


def quant_linear_cases() -> Iterator[Case]:
    for quant_type in FORMATS:
        yield gguf_case(ops.quant_linear, quant_type, 4096, 4096, 4096)
    yield gguf_case(ops.quant_linear, "Q4_K", 128, 4096, 4096)


def nvfp4_linear_cases() -> Iterator[Case]:
    for rows, columns in ((1, 14336), (4096, 4096)):
        x = randn(rows, 4096)
        (codes, scales) = (part.cuda() for part in nvfp4.random_weight(columns, 4096))
        dense = (nvfp4.dequantize(codes, scales) / 1024).half()
        ours = functools.partial(ops.nvfp4_linear, tensor_scale=1 / 1024)
        flops = 2 * rows * columns * 4096 if rows > 1 else 0
        yield Case(f"{rows} x {columns} x 4096", (x, codes, scales), ours, {"cuBLAS fp16": F.linear}, flops, (x, dense))


def int8_linear_cases() -> Iterator[Case]:
    """`_int_mm` is given x in int8 already, and neither scales its sums nor rounds them."""
    for rows in (4096, 128):
        x = randn(rows, 4096)
        (weight, scales) = (part.cuda() for part in int8.random_weight(4096, 4096))
        peers: dict[str, Function] = {"_int_mm": lambda x, weight: torch._int_mm(x, weight.T)}
        rounded = (x * 25).round().to(torch.int8), weight
        yield Case(f"{rows} x 4096 x 4096", (x, weight, scales), ops.int8_linear, peers, 2**25 * rows, rounded, False)


def image(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    return randn(*shape, dtype=dtype).contiguous(memory_format=torch.channels_last)


def conv2d_cases() -> Iterator[Case]:
    """The layers of an image decoder. There is no bias, which torch would add in a pass of its own."""
    for side, depth, channels, size, stride, dtype in (
        (128, 512, 512, 3, 1, torch.float16),
        (256, 512, 512, 3, 1, torch.bfloat16),
        (512, 256, 256, 3, 1, torch.float16),
        (1024, 128, 128, 3, 1, torch.float16),
        (512, 512, 256, 1, 1, torch.float16),
        (512, 256, 256, 3, 2, torch.float16),
    ):
        inputs = image(1, depth, side, side, dtype=dtype), image(channels, depth, size, size, dtype=dtype) / 32
        name = f"{side}², {depth} to {channels}, {size} x {size}, stride {stride}" + (
            " bf16" if dtype == torch.bfloat16 else ""
        )
        ours, theirs = (functools.partial(op, stride=stride, padding=size // 2) for op in (ops.conv2d, F.conv2d))
        yield Case(name, inputs, ours, {"cuDNN": theirs}, 2 * (side // stride * size) ** 2 * depth * channels)


def group_norm_cases() -> Iterator[Case]:
    for side, channels in ((1024, 128), (128, 512)):
        inputs = image(1, channels, side, side), randn(channels), randn(channels)
        peers: dict[str, Function] = {"torch": lambda x, *affine: F.silu(F.group_norm(x, 32, *affine))}
        name = f"{side}², {channels} channels, with SiLU"
        yield Case(name, inputs, lambda x, *affine: ops.group_norm(x, 32, *affine, silu=True), peers)


CASES = {
    "attention": attention_cases,
    "paged_attention": paged_attention_cases,
    "linear": linear_cases,
    "rms_norm": rms_norm_cases,
    "quant_matvec": quant_matvec_cases,
    "quant_linear": quant_linear_cases,
    "nvfp4_linear": nvfp4_linear_cases,
    "int8_linear": int8_linear_cases,
    "conv2d": conv2d_cases,
    "group_norm": group_norm_cases,
}
