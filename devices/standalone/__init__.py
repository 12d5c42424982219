"""`tfl compile`: a step as C source that runs without Python."""
