"""Writing results and predictions."""
