"""Running programs on devices."""
