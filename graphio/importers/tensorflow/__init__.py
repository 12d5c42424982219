"""Imports TensorFlow GraphDef files and SavedModels."""
