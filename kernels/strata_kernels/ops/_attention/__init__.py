"""`ops.attention`."""
