"""Tables of any format, as columns of numbers, classes or text."""
