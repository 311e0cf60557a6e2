"""Showing what an optimizer will do, before it does it."""
