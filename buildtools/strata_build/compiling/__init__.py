"""From exported source and CUDA files to gated images."""
