"""A whole job: building it, checkpoints, logging, health checks and the self-test."""
