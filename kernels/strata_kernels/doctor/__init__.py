"""What on a machine can run on its GPUs, and the commands that mend the rest."""
