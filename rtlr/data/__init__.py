"""Tasks and files. This package knows nothing of networks."""
