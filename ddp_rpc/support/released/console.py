"""Now printing.py and devices.py."""

from .devices import announce
from .printing import SECONDS_BETWEEN_LINES, say, show_progress, speaks

__all__ = ["SECONDS_BETWEEN_LINES", "announce", "say", "show_progress", "speaks"]
