COPY = """
@triton.jit
def copy(source, target, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < n), at < n)
"""
COPY_TOML = """
[triton.copy]
function = "kernels:copy"
signature = { source = "*fp16:16", target = "*fp16:16", n = "i32" }
constants = { BLOCK = [64] }
"""
PRODUCT = """
@triton.jit
def product(left, right, out, depth, M: tl.constexpr, K: tl.constexpr):
    side, inner = tl.arange(0, M), tl.arange(0, K)
    total = tl.zeros((M, M), tl.float32)
    for step in range(depth):
        a = tl.load(left + step * M * K + side[:, None] * K + inner[None, :])
        b = tl.load(right + step * M * K + inner[:, None] * M + side[None, :])
        total = tl.dot(a, b, total)
    tl.store(out + side[:, None] * M + side[None, :], total)
"""


def product_toml(configs, element="fp16", more=""):
    return f"""
[triton.product]
function = "kernels:product"
signature = {{ left = "*{element}:16", right = "*{element}:16", out = "*fp32:16", depth = "i32" }}
configs = [{configs}]
{more}
"""
