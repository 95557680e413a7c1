"""Triton helpers that the ops share."""
