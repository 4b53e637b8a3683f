"""Python imports this on starting, so the watcher reaches processes that the script spawns."""

import sys
from pathlib import Path

# multiprocessing's helper runs none of the script, and need not wait for torch to be imported.
if not any("resource_tracker" in word for word in sys.orig_argv):
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from checker import watcher

    del sys.path[0]
    watcher.install()
