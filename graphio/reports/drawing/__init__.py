"""Drawings of a graph. Graphviz lays them out."""
