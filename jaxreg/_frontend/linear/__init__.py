"""The linear entry points and their results."""
