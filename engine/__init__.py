"""From a document to results: graphs, ops, programs, sessions and training."""
