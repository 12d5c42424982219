"""What is written for people to look at: curves, TensorBoard events and drawings."""
