"""Mechanics that the examples share, one job a file. The ideas are in the scripts one level up."""
