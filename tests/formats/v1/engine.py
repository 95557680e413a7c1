"""Someone else's kernels, and the host code that launches them. It knows nothing of strata-kernels."""

import engine_settings
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

GAIN = tl.constexpr(2.0)
HOOKED = []


@triton.constexpr_function
def newer_than(number):
    return triton.runtime.driver.active.get_current_target().arch > number


@triton.constexpr_function
def major():
    return torch.cuda.get_device_capability()[0]


@triton.jit
def amplify(x):
    return x * GAIN + engine_settings.BIAS


@triton.jit
def negate(x):
    return -x


@triton.heuristics({"HAS_EXTRA": lambda args: args["extra"] is not None})
@triton.autotune(
    [
        triton.Config({"BLOCK": size}, num_warps=warps, pre_hook=lambda args: HOOKED.append(args["BLOCK"]))
        for size, warps in [(16, 1), (32, 1), (1024, 4)]
    ],
    key=["n"],
    prune_configs_by={"early_config_prune": lambda configs, args, **kwargs: configs[1:]},
)
@triton.heuristics({"EVEN": lambda args: args["BLOCK"] == 32})
@triton.jit
def accumulate(x, extra, out, n, BLOCK: tl.constexpr, HAS_EXTRA: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = amplify(tl.load(x + at, at < n))
    if HAS_EXTRA:
        value += tl.load(extra + at, at < n)
    tl.atomic_add(out + at, value, at < n)


@triton.jit(do_not_specialize=["count"])
def apply(pair, count, wide: tl.int64, flag, mode, FUNCTION: tl.constexpr, DTYPE: tl.constexpr, SHAPE: tl.constexpr):
    at = tl.arange(0, SHAPE[0])
    value = FUNCTION(tl.load(pair[0] + at)).to(DTYPE) + count + wide + flag
    tl.store(pair[1] + at, value + (100 if mode == "high" else 0))


@triton.jit
def which_arch(out, SMS: tl.constexpr):
    tl.store(out, (7777 if newer_than(80) else 3333) + 10000 * major())
    tl.store(out + 1, SMS)


def set_block(args):
    args["tiles"].block_shape = [args["ROWS"], 32]


@triton.autotune([triton.Config({"ROWS": rows}, pre_hook=set_block) for rows in (8, 16)], key=[])
@triton.jit
def double_tiles(tiles, ROWS: tl.constexpr):
    at = [tl.program_id(0) * ROWS, 0]
    tiles.store(at, tiles.load(at) * 2)


def run_accumulate(x):
    out = torch.zeros_like(x)
    accumulate[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, None, out, len(x))
    return out


def run_apply(x, function=negate, count=16):
    out = torch.empty_like(x)
    apply[(1,)]((x, out), count, 1, True, tl.constexpr("high"), function, tl.float32, (len(x),), num_warps=2)
    return out


def run_which_arch():
    out = torch.zeros(2, dtype=torch.int32, device="cuda")
    which_arch[(1,)](out, torch.cuda.get_device_properties(out.device).multi_processor_count)
    return out


def run_double_tiles(x):
    double_tiles[lambda meta: (len(x) // meta["ROWS"],)](TensorDescriptor.from_tensor(x, [1, 32]))
    return x
