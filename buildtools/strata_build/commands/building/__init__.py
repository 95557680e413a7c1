"""The commands that set up a project and make its wheels."""
