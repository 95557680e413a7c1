"""From CUDA sources to a shared library."""
