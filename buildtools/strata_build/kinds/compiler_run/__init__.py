"""A recorded run of nvcc, or of the linker after it."""
