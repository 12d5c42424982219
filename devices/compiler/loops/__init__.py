"""Loop nests: what a Program computes, element by element, on any device."""
