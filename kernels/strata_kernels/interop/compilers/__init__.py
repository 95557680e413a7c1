"""Stands where nvcc does, for programs that run the compiler themselves."""
