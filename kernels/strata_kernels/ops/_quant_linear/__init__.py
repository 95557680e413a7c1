"""`ops.quant_linear`."""
