"""Launch the real scripts, watch them, and compare what they wrote."""
