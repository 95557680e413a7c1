"""What each PTX instruction does, as C++ for a whole warp. `table.py` says how to add one."""
