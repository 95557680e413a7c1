"""Running a workload, and writing down the kernels that it launches."""
