"""Runs a workload on a simulated card, and gathers what the simulator found."""
