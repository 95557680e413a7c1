"""Verifies libraries, extensions and runs of nvcc by a workload's results, since their launches cannot be seen."""
