"""What users call: the command line, the Python functions, and one file for each command."""
