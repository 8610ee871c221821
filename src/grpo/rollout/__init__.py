"""From prompts to rewarded episodes: the collector, tools, environments and agents."""
