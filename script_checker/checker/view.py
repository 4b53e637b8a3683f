"""A private view of the whole file system, in which a trial may write anywhere.

The view starts as a read-only copy of every mount, so nothing real can change. Overlays then make
it writable: reads fall through to the real files, and writes go to a layer in the scratch
directory.
"""

import hashlib
import os
import re
import sys
import tempfile
from pathlib import Path

from . import linux
from .mirror import entries, small_directories

ROOT = Path("/")
KERNELS_OWN = (Path("/proc"), Path("/sys"), Path("/dev"))
SHARED_MEMORY = Path("/dev/shm")


def is_real_root() -> bool:
    """Root in a user namespace, as in a rootless container, has only some of the user ids."""
    return os.geteuid() == 0 and "4294967295" in Path("/proc/self/uid_map").read_text()


def enter_mount_namespace() -> None:
    user = os.geteuid()
    group = os.getegid()
    try:
        linux.call("unshare", linux.CLONE_NEWNS)
    except PermissionError:  # Anyone may mount in a user namespace of their own.
        linux.call("unshare", linux.CLONE_NEWUSER | linux.CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    # Otherwise the mounts that follow would appear in the real system too.
    linux.call("mount", None, b"/", None, linux.MS_REC | linux.MS_PRIVATE, None)


def likely_to_be_written() -> list[Path]:
    """The user's own directories, and those that the command line names."""
    named = [Path(os.path.realpath(word.rpartition("=")[2])) for word in sys.argv[1:]]
    near = [directory for path in named for directory in (path, *path.parents)]
    paths = [Path.home().resolve(), Path("/var/tmp").resolve(), *near]
    return [*filter(os.path.isdir, paths), *small_directories(Path.cwd())]


def mount_points() -> set[Path]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    escaped = [line.split()[4] for line in lines]  # A space is written as \040.
    names = [re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), name) for name in escaped]
    return {Path(os.fsdecode(name)) for name in names}


class View:
    def __init__(self, layers: Path) -> None:
        self.layers = layers
        self.root = layers / "view"
        self.mount_points = mount_points()
        self.overlaid: list[Path] = []
        # In a user namespace, the kernel cannot copy a directory of another user or group into a
        # layer. So those in which a script is likely to write are put there beforehand.
        self.likely = likely_to_be_written()

    def inside(self, path: Path) -> Path:
        return self.root / path.relative_to(ROOT)

    def mounts_below(self, directory: Path) -> list[Path]:
        """Without those that lie in another of them."""
        below = {point for point in self.mount_points if directory in point.parents}
        return sorted(point for point in below if below.isdisjoint(point.parents))

    def overlay(self, directory: Path) -> None:
        upper = self.layers / hashlib.sha256(bytes(directory)).hexdigest()
        if not upper.exists():  # The run after a kill keeps the layers of the killed one.
            upper.mkdir(parents=True)
            for path in self.likely:
                if path.is_relative_to(directory):
                    (upper / path.relative_to(directory)).mkdir(parents=True, exist_ok=True)
        work = tempfile.mkdtemp(dir=self.layers)
        paths = {"lowerdir": directory, "upperdir": upper, "workdir": work}
        options = [name + "=" + re.sub(r"([,:\\])", r"\\\1", str(paths[name])) for name in paths]
        options.append("volatile")  # Nothing needs to reach the disk.
        # The first lets a real directory be renamed. Only root may ask for it.
        options.append("redirect_dir=on" if is_real_root() else "userxattr")
        target = bytes(self.inside(directory))
        linux.call("mount", b"overlay", target, b"overlay", 0, os.fsencode(",".join(options)))
        self.overlaid.append(directory)

    def make_writable(self, directory: Path) -> None:
        """What the kernel cannot overlay stays read-only."""
        if directory in KERNELS_OWN or os.path.islink(directory) or not os.path.isdir(directory):
            return
        mounts = self.mounts_below(directory)
        try:
            self.overlay(directory)
        except OSError:
            # In a user namespace, it refuses a directory that has mounts below it.
            if mounts:
                for entry in entries(directory):
                    self.make_writable(entry)
            return
        for point in mounts:  # The overlay hides them.
            if os.path.exists(point) and os.path.exists(self.inside(point)):
                linux.bind_read_only(point, self.inside(point))
                self.make_writable(point)


def enter(layers: Path, shared: Path) -> Path:
    """Move this process, and all that it starts, into the view. Only `shared` stays real.

    Returns the top of the overlay that has the working directory.
    """
    working_directory = Path.cwd()
    enter_mount_namespace()
    view = View(layers)
    view.root.mkdir(parents=True, exist_ok=True)
    linux.bind_read_only(ROOT, view.root)
    view.make_writable(ROOT)
    view.make_writable(SHARED_MEMORY)
    linux.bind(shared, view.inside(shared))
    os.chroot(view.root)
    os.chdir(working_directory)
    for needed in (working_directory, SHARED_MEMORY):
        if os.statvfs(needed).f_flag & os.ST_RDONLY:
            raise OSError(f"no overlay could be mounted on {needed}")
    return max(top for top in view.overlaid if working_directory.is_relative_to(top))
