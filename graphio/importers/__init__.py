"""Other tools' model files, read as graph files."""
