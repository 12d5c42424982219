"""Files of tensors, and tensors written as text."""
