"""The build machine's side: projects, compilers, gates and wheels.

<!-- PYTEST_DONT_REWRITE: pytest rewrites a plugin's whole distribution, and warns of what is imported already. -->
"""
