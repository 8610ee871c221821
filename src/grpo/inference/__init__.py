"""Requests in, turns out. `sampler.py` has the protocol; `fast.py` and `plain.py` follow it."""
