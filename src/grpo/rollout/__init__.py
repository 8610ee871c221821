"""Episodes of several turns: tools, environments, and agents behind an endpoint."""
