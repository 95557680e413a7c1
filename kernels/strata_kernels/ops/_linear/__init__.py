"""`ops.linear`."""
