"""Write snapshot.pt, find the newest one on any node, and resume from it exactly.

The script decides what a snapshot holds. `Snapshots` stores it, and refuses another job's.
"""

from .snapshot_format import read_snapshot
from .snapshots import Snapshots, load_optimizer, throwaway_step
from .transfer import NO_PART, WHOLE, join_rows
