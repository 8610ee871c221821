"""Training. `loop.py` is the algorithm."""
