"""Imports TensorFlow GraphDef files."""
