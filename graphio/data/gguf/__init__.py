"""GGUF files. Each stands for the folder that transformers would have saved its model in."""
