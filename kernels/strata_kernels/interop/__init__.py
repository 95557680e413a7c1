"""What knows Triton's and torch's internals. Every patch of either is made here, and can be undone."""
