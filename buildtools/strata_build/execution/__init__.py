"""Running work: child processes, the machine's limits, progress and Dask."""
