"""What a cache wheel holds: the manifest, its rows, and how types and constants are spelt."""
