"""A GPU made of software. It stands where the CUDA driver does, and runs PTX on the CPU."""
