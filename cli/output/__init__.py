"""How results, errors and progress are shown."""
