"""The graph of layers, its parameters and its forward step."""
