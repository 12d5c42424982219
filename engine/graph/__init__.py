"""The Graph: named user ops, with blocks expanded and dimensions symbolic."""
