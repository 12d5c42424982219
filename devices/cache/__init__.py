"""What is kept on disk between runs, so that a second start neither parses, traces nor compiles."""
