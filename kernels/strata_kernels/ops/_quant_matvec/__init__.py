"""`ops.quant_matvec`."""
