from .kernels import apply_twice, halve  # noqa: F401
