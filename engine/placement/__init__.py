"""Chooses a device for each node, by simulating the step."""
