"""One file for each tracker. Each imports its library only when it is used."""
