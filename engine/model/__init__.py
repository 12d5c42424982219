"""A model: a graph, its weights, and how its inputs are read."""
