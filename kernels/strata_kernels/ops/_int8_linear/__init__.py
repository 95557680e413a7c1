"""`ops.int8_linear`."""
