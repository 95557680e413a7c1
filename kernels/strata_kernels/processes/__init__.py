"""Runs compilers in processes of their own, for a build or for a live compile."""
