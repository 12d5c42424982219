"""Generates sequences of tokens with any graph that follows the protocol in `decoder.py`."""
