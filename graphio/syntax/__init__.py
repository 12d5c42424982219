"""Graph files as text: reading them into a Document, and writing them back."""
