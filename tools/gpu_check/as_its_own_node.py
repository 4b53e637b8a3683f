"""Run a script as if this rank were alone on its node, so that all ranks take device 0.

NCCL refuses two ranks on one device of a host. Told that they are on two hosts, it connects them
by sockets, here on loopback. That is slow, but the collectives are real.
"""

import os
import sys

if __name__ == "__main__":
    os.environ.update(
        NCCL_HOSTID=f"node{os.environ['RANK']}",
        LOCAL_RANK="0",
        LOCAL_WORLD_SIZE="1",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
