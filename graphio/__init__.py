"""Files: graphs, tensors and data sets, and the errors that point into them."""
