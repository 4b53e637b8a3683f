"""Load the probes named in TEST_PROBES, so that no example needs a switch for its tests."""

import gc
import importlib
import json
import os

gc.set_threshold(700, 10, 1000)  # Fewer full collections, which slow the import of torch.

for name, options in json.loads(os.environ.get("TEST_PROBES", "{}")).items():
    importlib.import_module(f"probe_{name}").install(**options)
