"""`ops.conv2d`."""
