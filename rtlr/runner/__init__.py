"""Experiments: from a config to tables and pictures."""
