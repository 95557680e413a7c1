"""What on a machine can run on its GPUs, and the commands that fix the rest."""
