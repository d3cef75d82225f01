"""Gradient methods: the tape that they share, then one method to a file."""
