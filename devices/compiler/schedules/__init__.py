"""Schedules: the order in which a CPU or a GPU walks a nest."""
