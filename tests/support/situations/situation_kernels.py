"""Small kernels for what can happen around a launch. They need no torch: any object with an address is a tensor."""

import os
from types import SimpleNamespace

import situation_helpers
import triton
import triton.language as tl

SCALE = tl.constexpr(2)
WHILE_PRUNING = []


def prune(configs, arguments, **_):
    for hook in WHILE_PRUNING:
        hook()
    return configs[:2] if arguments["n"] < 100 else configs[1:]


@triton.autotune(
    [triton.Config({"BLOCK": size}) for size in (32, 64, 128)],
    key=["n"],
    prune_configs_by={"early_config_prune": prune},
    reset_to_zero=["out"],
    do_bench=lambda launch, quantiles: [1.0, 1.0, 1.0],
)
@triton.jit
def tuned(out, n, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), n)


@triton.jit
def clamp(out, LIMIT: tl.constexpr = float("inf")):
    tl.store(out, tl.minimum(tl.load(out) * SCALE, LIMIT))


@triton.jit
def apply(out, FUNCTION: tl.constexpr):
    tl.store(out, FUNCTION(tl.load(out)))


@triton.jit
def warps(out, num_warps: tl.constexpr = 2):
    tl.store(out, num_warps)


@triton.jit
def stages(out, num_warps, num_ctas: tl.constexpr):
    tl.store(out, num_warps + num_ctas)


@triton.jit
def any_number(out, *terms):
    tl.store(out, terms[0])


@triton.constexpr_function
def arch():
    return triton.runtime.driver.active.get_current_target().arch


@triton.constexpr_function
def size():
    return int(os.environ.get("SITUATION_SIZE", 1))


@triton.constexpr_function
def arch_or_setting(name):
    return int(os.environ.get(name, triton.runtime.driver.active.get_current_target().arch))


@triton.jit
def by_arch(out):
    tl.store(out, arch() + tl.target_info.cuda_capability_geq(9, 0) + size())


@triton.jit
def by_arch_or_setting(out):
    tl.store(out, arch_or_setting("SITUATION_SIZE"))


def main():
    out, half = (SimpleNamespace(dtype=name, data_ptr=lambda: 16) for name in ("float32", "float16"))
    for tensor, n in ((out, 16), (half, 16), (out, 160)):
        tuned[(1,)](tensor, n)
    apply[(1,)](out, situation_helpers.bend)
    warps[(1,)](out, 8)
    warps[(1,)](out, num_warps=8)
    warps[(1,)](out)
    stages[(1,)](out, 3, 3)
    stages[(1,)](out, num_warps=2, num_ctas=1)
    for kernel in (by_arch, by_arch_or_setting):
        kernel[(1,)](out)
        kernel[(1,)](half)


if __name__ == "__main__":
    main()
