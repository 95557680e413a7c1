"""`ops.rms_norm`."""
