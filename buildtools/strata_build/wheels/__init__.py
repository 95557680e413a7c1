"""Packaging: cell wheels, a project's main wheel, and the runtime's."""
