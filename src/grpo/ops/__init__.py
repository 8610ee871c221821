"""Log-probabilities of sampled tokens, with their gradient. Start at `scorer.py`."""
