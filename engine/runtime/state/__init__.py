"""Variables between steps: how they reach a device, and how a step's writes are applied."""
