"""`ops.nvfp4_linear`."""
