"""mamba-ssm imports this extension for Mamba-1. Its Triton kernels, which the corpus uses, never call it."""
