"""Finds the binaries of a wheel, a folder or an installed package."""
