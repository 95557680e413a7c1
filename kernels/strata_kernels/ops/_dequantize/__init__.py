"""`ops.dequantize`."""
