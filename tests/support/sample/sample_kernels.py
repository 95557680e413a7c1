import triton
import triton.language as tl


@triton.jit
def scale(x, out, factor, n, NEGATE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n) * factor
    tl.store(out + at, -value if NEGATE else value, at < n)


@triton.jit
def scalars(out, flag, i8, u8, i16, u16, i32, u32, i64, u64, half, brain, single, double):
    values = (flag, i8, u8, i16, u16, i32, u32, i64, u64, half, brain, single, double)
    for index in tl.static_range(13):
        tl.store(out + index, values[index].to(tl.float64))


@triton.jit
def pair_sum(pair, out, bias, offset=2.0):
    total = tl.load(pair[0]) + pair[1] + offset
    if bias is not None:
        total += tl.load(bias)
    tl.store(out, total)


@triton.jit
def square(a, out, steps, SIZE: tl.constexpr):
    at = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
    total = tl.zeros((128, 128), tl.float32)
    for step in tl.range(steps, num_stages=SIZE):
        total = tl.dot(tl.load(a + step * 16384 + at), tl.load(a + (step + 1) * 16384 + at), total)
    tl.store(out + at, total)


@triton.jit
def copy_tiles(source, target, ROWS: tl.constexpr):
    at = [tl.program_id(0) * ROWS, 0]
    target.store(at, source.load(at) + 1)


@triton.jit
def copy_with_scratch(source, target, rows):
    tiles = tl.make_tensor_descriptor(source, [rows, 64], [64, 1], [16, 64])
    at = (tl.program_id(0) * 16 + tl.arange(0, 16))[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(target + at, tiles.load([tl.program_id(0) * 16, 0]) + 1)


@triton.jit
def increment(x, MODE: tl.constexpr):
    if MODE == "dependent":
        tl.extra.cuda.gdc_wait()
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(x + at, tl.load(x + at) + 1)
