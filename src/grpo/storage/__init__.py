"""The run directory. `schema.py` defines its format, and docs/runs.md describes it."""
