"""Sampling with vLLM, over HTTP. Nothing here imports it."""
