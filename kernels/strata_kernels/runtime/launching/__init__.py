"""Launches that take more than the C launcher does alone. A plain launch imports none of this."""
