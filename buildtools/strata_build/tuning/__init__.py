"""Timing the configs of a cache on a real GPU."""
