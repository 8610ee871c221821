"""The settings of a job, their names, and the same job in TRL's terms."""
