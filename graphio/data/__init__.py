"""Files of values: tensors, tables, checkpoints and results."""
