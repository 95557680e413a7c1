"""What each arch has of each kernel, read from finished wheels."""
