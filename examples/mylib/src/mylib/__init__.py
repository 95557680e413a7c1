"""A small library for the tutorial. Nothing in it knows of strata-kernels."""

from mylib.norms import rms_norm

__all__ = ["rms_norm"]
__version__ = "2.3.1"
