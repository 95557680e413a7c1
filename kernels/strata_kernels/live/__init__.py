"""Live compiles: what no wheel holds goes through the compiler driver, and is kept in the local cache."""
