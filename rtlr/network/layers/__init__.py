"""Layers, a family to a file."""
