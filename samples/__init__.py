"""Graphs that run as they are."""
