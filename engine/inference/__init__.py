"""Using a model: on batches of examples, and step after step to generate."""
