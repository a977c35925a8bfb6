"""What a test can do with its fabric."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import signal
import subprocess
from collections.abc import Sequence
from typing import Any

from . import command
from .fabric import Fabric


class Softhca:
    """The `softhca` fixture. Ports come up again, and processes are killed, when the test ends."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        self._log_start = fabric.log_size()
        self._processes: list[subprocess.Popen[Any]] = []
        self._has_ports_down = False
        self._counters_at_start = self.status()["counters"]

    def status(self) -> dict[str, Any]:
        """The report of `softhca status --json`."""
        report: dict[str, Any] = json.loads(command.call("status", "--json"))
        return report

    def counters(self) -> dict[str, int]:
        """How far each of the fabric's counters has risen during this test."""
        counters = self.status()["counters"].items()
        return {name: count - self._counters_at_start.get(name, 0) for name, count in counters}

    def explanations(self) -> list[str]:
        """The lines that softhca has printed during this test, in any process."""
        return self._fabric.read_log(self._log_start).decode(errors="replace").splitlines()

    def port_down(self, device: str | None = None) -> None:
        """Takes down the port of every device, or of one such as "softhca1"."""
        self._has_ports_down = True
        self._switch_port("down", device)

    def port_up(self, device: str | None = None) -> None:
        self._switch_port("up", device)

    def _switch_port(self, state: str, device: str | None) -> None:
        command.call("port", state, *([] if device is None else [f"--device={device}"]))

    def start(
        self,
        args: str | Sequence[str | os.PathLike[str]],
        *,
        fault: str | None = None,
        nodes: int | None = None,
        flags: Sequence[str] = (),
        **options: Any,
    ) -> subprocess.Popen[Any]:
        """Starts a command on the test's fabric, or on the first of a new cluster's `nodes`.

        A string is split into words, but no shell sees it. `fault` is a value for --fault, `flags`
        are more flags of `softhca run` or `softhca cluster`, and `options` are Popen's.
        """
        words = [command.path(), *(["run"] if nodes is None else ["cluster", f"--nodes={nodes}"])]
        words += [] if fault is None else [f"--fault={fault}"]
        words += [*_words(flags), "--", *_words(args)]
        process = subprocess.Popen(words, **{"text": True, **options, "start_new_session": True})
        self._processes.append(process)
        return process

    def run(
        self,
        args: str | Sequence[str | os.PathLike[str]],
        *,
        check: bool = True,
        timeout: float | None = command.TIMEOUT,
        **options: Any,
    ) -> subprocess.CompletedProcess[Any]:
        """As `start`, but waits, and returns the status and the standard output."""
        process = self.start(args, **{"stdout": subprocess.PIPE, **options})
        try:
            output = process.communicate(timeout=timeout)
        finally:
            _kill(process)
        done = subprocess.CompletedProcess(process.args, process.returncode, *output)
        if check:
            done.check_returncode()
        return done

    def _finish(self) -> None:
        for process in self._processes:
            _kill(process)
        if self._has_ports_down:
            self.port_up()


def _words(line: str | Sequence[str | os.PathLike[str]]) -> list[str]:
    return shlex.split(line) if isinstance(line, str) else [os.fspath(word) for word in line]


def _kill(process: subprocess.Popen[Any]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    # Leaving it closes the pipes, and waits.
    with contextlib.suppress(BrokenPipeError), process:
        pass
