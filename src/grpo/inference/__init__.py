"""Sampling: the Engine protocol, and the engine that runs in this process."""
