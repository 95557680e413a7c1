"""Whether a wheel, library, folder or installed package runs on an arch, judged from what its binaries hold."""
