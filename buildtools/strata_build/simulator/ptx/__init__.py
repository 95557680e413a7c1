"""Reads PTX, and makes one straight list of steps of each kernel."""
