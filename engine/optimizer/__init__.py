"""`tfl optimize`: named passes that rewrite a Graph, and writing it back as a file."""
