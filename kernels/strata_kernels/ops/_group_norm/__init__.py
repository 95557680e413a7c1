"""`ops.group_norm`."""
