"""Devices: what runs a Program."""
