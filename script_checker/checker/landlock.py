"""Have the kernel refuse a trial's writes outside the scratch directory.

It needs no privilege, so it works in containers that allow no private view.
"""

import os
import struct
from pathlib import Path

from . import linux

WRITE_FILE = 1 << 1
REMOVE_FILE = 1 << 5
MAKE_FILE = 1 << 8
TRUNCATE = 1 << 14  # Linux 6.2 added it. An older kernel refuses the whole set of rules.
# Bits 4 to 14: every way to make, remove, rename or shorten something.
EVERY_CHANGE = WRITE_FILE | sum(1 << bit for bit in range(4, 15))
RULE_PATH_BENEATH = 1
SHARED_MEMORY = Path("/dev/shm")


def enter(writable: Path) -> None:
    """It binds this process, and all that it starts."""
    if Path.cwd().is_relative_to(SHARED_MEMORY):
        raise OSError(f"it cannot protect {SHARED_MEMORY}")
    handled = struct.pack("Q", EVERY_CHANGE)
    rules = linux.call("syscall", linux.SYS_LANDLOCK_CREATE_RULESET, handled, len(handled), 0)
    allowed = {
        writable: EVERY_CHANGE,
        Path(os.devnull): WRITE_FILE,
        # Loader workers hand their batches over in files there.
        SHARED_MEMORY: WRITE_FILE | REMOVE_FILE | MAKE_FILE | TRUNCATE,
    }
    for path, access in allowed.items():
        descriptor = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", access, descriptor)
        linux.call("syscall", linux.SYS_LANDLOCK_ADD_RULE, rules, RULE_PATH_BENEATH, rule, 0)
        os.close(descriptor)
    linux.switch_on(linux.PR_SET_NO_NEW_PRIVS)
    linux.call("syscall", linux.SYS_LANDLOCK_RESTRICT_SELF, rules, 0)
    os.close(rules)
