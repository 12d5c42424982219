"""Cutting a Program into segments for devices, and running them."""
