"""From rows to groups of episodes with their rewards."""
