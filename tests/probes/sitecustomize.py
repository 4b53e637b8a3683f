"""Load the probes named in TEST_PROBES into a process, so that no example needs a switch for its tests."""

import importlib
import json
import os

for name, options in json.loads(os.environ.get("TEST_PROBES", "{}")).items():
    importlib.import_module(f"probe_{name}").install(**options)
