"""Puts pytest's processes on fabrics of their own.

A device needs a library that is loaded as a process starts. So pytest starts itself again under
`softhca run`, before it has imported any test code, and starts xdist's workers in the same way.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from . import command

# Set for a process that `launcher` has started.
LAUNCHED = "SOFTHCA_PYTEST_LAUNCHED"
LOG_FILE = "SOFTHCA_LOG_FILE"


def launcher() -> list[str]:
    """The words that run a command on a new fabric."""
    name = f"pytest-{secrets.token_hex(4)}"
    return [command.path(), "run", f"--fabric={name}", "--", "env", f"{LAUNCHED}=1"]


def restart() -> NoReturn:
    """Replaces this process with the same command line, on a new fabric."""
    arguments = Path("/proc/self/cmdline").read_bytes().split(b"\0")[1:-1]
    words = [*launcher(), sys.executable, *map(os.fsdecode, arguments)]
    sys.stdout.flush()
    sys.stderr.flush()
    os.execv(words[0], words)


class Fabric:
    """The fabric that this process is on, and the file that its programs explain failures in."""

    def __init__(self, is_ours: bool) -> None:
        self.name = os.environ["SOFTHCA_FABRIC"]
        self._folder = Path(os.environ["SOFTHCA_DIR"])
        self._is_ours = is_ours
        self._pid = os.getpid()
        self._hold = self._connect()

        self.users_log = os.environ.get(LOG_FILE, "").strip()
        if not self.users_log:
            descriptor, os.environ[LOG_FILE] = tempfile.mkstemp(prefix="softhca-", suffix=".log")
            os.close(descriptor)
        self.log = Path(os.environ[LOG_FILE])

    def _connect(self) -> socket.socket:
        """The service stays while it has a client, and with it the counters and the ports."""
        command.call("env", "--capture=")
        hold = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # The folder's own path may be too long for a socket's address.
        folder = os.open(self._folder, os.O_PATH)
        try:
            hold.connect(f"/proc/self/fd/{folder}/socket")
        finally:
            os.close(folder)
        return hold

    def log_size(self) -> int:
        return self.log.stat().st_size if self.log.exists() else 0

    def read_log(self, start: int) -> bytes:
        if self.log_size() <= start:
            return b""
        with self.log.open("rb") as file:
            file.seek(start)
            return file.read()

    def close(self) -> None:
        with self._hold:
            if os.getpid() != self._pid:
                return
            if self._is_ours:
                with contextlib.suppress(OSError, ValueError):
                    self._end_service()
                # Not in this process, where a look at the counters would start the service again.
                subprocess.run(["rm", "-rf", "--", self._folder], env={}, check=False)
        if not self.users_log:
            os.environ.pop(LOG_FILE, None)
            self.log.unlink(missing_ok=True)

    def _end_service(self) -> None:
        """Left to itself, it would write to its folder once more."""
        ending = select.poll()
        ending.register(self._hold, select.POLLIN)
        # While the connection lasts, the id in the lock is the service's.
        if not ending.poll(0):
            os.kill(int((self._folder / "lock").read_text()), signal.SIGKILL)
            ending.poll(5000)
