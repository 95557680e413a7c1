"""Packaging: cell wheels, a project's top wheel, and the runtime's."""
