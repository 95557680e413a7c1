import triton
import triton.language as tl


@triton.jit
def shift(pair, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(pair[1] + at, tl.load(pair[0] + at, at < n) + 1.5, at < n)


@triton.autotune([triton.Config({"K": 32})], key=[])
@triton.jit
def product(left, right, out, depth, K: tl.constexpr):
    side, inner = tl.arange(0, 32), tl.arange(0, K)
    total = tl.zeros((32, 32), tl.float32)
    for start in range(0, depth, K):
        a = tl.load(left + side[:, None] * depth + start + inner[None, :])
        b = tl.load(right + (start + inner[:, None]) * 32 + side[None, :])
        total = tl.dot(a, b, total)
    tl.store(out + side[:, None] * 32 + side[None, :], total.to(out.dtype.element_ty))


@triton.jit
def rounded_twice(x, out):
    at = tl.arange(0, 64)
    tl.store(out + at, (tl.load(x + at) * 3).to(tl.float16).to(tl.float32) + 1)


@triton.jit
def column_sums(x, out):
    at = tl.arange(0, 64)
    tl.atomic_add(out + at, tl.load(x + tl.program_id(0) * 64 + at))


@triton.jit
def enqueue(count, queue):
    tl.store(queue + tl.atomic_add(count, 1), tl.program_id(0))


@triton.jit
def by_arch(out):
    tl.store(out, 80 if tl.target_info.cuda_capability_geq(8, 0) else 75)


@triton.jit
def through_a_table(table):
    place = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(place, tl.load(place) + 1)


@triton.jit
def warp_count(out, num_warps: tl.constexpr):
    tl.store(out, num_warps * 100 + tl.extra.cuda.num_warps())
