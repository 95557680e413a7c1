"""The commands that work on finished wheels."""
