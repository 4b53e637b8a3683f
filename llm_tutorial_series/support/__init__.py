"""Mechanics that the examples share, one job a file. The ideas are in the scripts one level up."""

import os

# Scripts copied from an earlier release import modules that have since been renamed. No script here does.
__path__.append(os.path.join(os.path.dirname(__file__), "released"))
