"""Models as Hugging Face publishes them. Each architecture is a graph file in this folder."""
