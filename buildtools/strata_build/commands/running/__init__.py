"""The commands that run a user's workload."""
