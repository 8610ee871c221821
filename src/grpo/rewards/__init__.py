"""Reward functions: the built-in ones, and how any is loaded and called."""
