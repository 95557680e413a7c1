"""The build machine's side: projects, compilers, gates and wheels."""
