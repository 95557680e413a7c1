import triton.language as tl

EXTRA = tl.constexpr(40)
