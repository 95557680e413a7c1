"""Finished wheels: reading them, checking them as a set, and hosting them."""
