"""Load the probes named in TEST_PROBES into a process, so that no example needs a switch for its tests."""

import atexit
import gc
import importlib
import json
import os

# Full collections, during the import of torch and at the exit, are a quarter of a short process's time.
gc.set_threshold(700, 10, 1000)
atexit.register(gc.freeze)

for name, options in json.loads(os.environ.get("TEST_PROBES", "{}")).items():
    importlib.import_module(f"probe_{name}").install(**options)
