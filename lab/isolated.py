"""Runs a command in a network of its own, with only loopback: python -m lab.isolated COMMAND...

SGLang needs that, since its ranks' port listens on every interface whatever --host says.
"""

import fcntl
import os
import socket
import struct
import sys

import psutil

PREFIX = (sys.executable, "-m", "lab.isolated")
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def is_isolated() -> bool:
    """A new network may have tunnel devices too, but they are down."""
    return all(name == "lo" or not stats.isup for name, stats in psutil.net_if_stats().items())


if __name__ == "__main__":
    if sys.argv[1] != "--inside":
        as_root = ["--map-root-user"] * (os.geteuid() != 0)
        os.execvp("unshare", ["unshare", "--net", *as_root, *PREFIX, "--inside", *sys.argv[1:]])
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    os.execvp(sys.argv[2], sys.argv[2:])
