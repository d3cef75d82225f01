"""Pictures. Each function takes an optional `ax` and returns its figure."""
