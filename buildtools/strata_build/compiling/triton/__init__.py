"""From a Triton kernel to a cubin."""
