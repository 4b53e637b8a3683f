"""Make the real kernel allow less, as it does for an ordinary user or in a container."""

import ctypes
import errno
import platform
import struct

CALLS = {
    "unshare": {"x86_64": 272, "aarch64": 97}[platform.machine()],
    "landlock_create_ruleset": 444,
}
CAP_SYS_ADMIN = 21
libc = ctypes.CDLL(None)


def give_up_mounting():
    header = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
    sets = (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    sets[0] &= ~(1 << CAP_SYS_ADMIN)
    assert libc.capset(header, sets) == 0


def refuse(names):
    """With a seccomp filter, as Docker does."""
    program = struct.pack("HBBI", 0x20, 0, 0, 0)  # Load the call's number.
    for name in names:
        program += struct.pack("HBBI", 0x15, 0, 1, CALLS[name])  # If it is this one,
        program += struct.pack("HBBI", 0x06, 0, 0, 0x50000 | errno.EPERM)  # fail.
    program += struct.pack("HBBI", 0x06, 0, 0, 0x7FFF0000)  # Allow the rest.
    code = ctypes.create_string_buffer(program)
    described = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    assert libc.prctl(38, *map(ctypes.c_long, (1, 0, 0, 0))) == 0  # No new privileges.
    assert libc.prctl(22, ctypes.c_long(2), described) == 0


def install(root=True, refuses=()):
    if not root:
        give_up_mounting()
    if refuses:
        refuse(refuses)
