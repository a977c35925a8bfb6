"""Runs each kind of program once, pinned to its cores, and reads one figure from its output."""

import contextlib
import csv
import enum
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

TARGET = Path(__file__).resolve().parent.parent / "target"
TIMEOUT_S = 120


class BenchError(Exception):
    """A program failed, hung, or printed no figure."""


class Way(enum.Enum):
    """How a peer reaches the program's memory. The value has the client's and the server's flag."""

    MAPPED = ("--adopt=auto", "--adopt=auto")
    COPIED = ("--adopt=never", "--adopt=never")
    WIRE = ("--addr=127.0.0.2", "--addr=127.0.0.3")

    def __str__(self) -> str:
        return self.name.lower()

    def launchers(self) -> list[list[str]]:
        """What to put before the client and before the server to run them on the device."""
        softhca = str(TARGET / "release/softhca")
        return [[softhca, "run", "--fabric=bench", flag, "--"] for flag in self.value]


@dataclass(frozen=True)
class Job:
    """One run of a program."""

    size: int
    iterations: int
    client_cpu: int
    server_cpu: int
    client_launcher: list[str]
    server_launcher: list[str]


@dataclass(frozen=True)
class Perftest:
    """A stock perftest program. Gives nanoseconds per message."""

    name: str
    on_device = True

    def run(self, job: Job) -> float:
        # The usual report rounds latency to 10 ns. --output gives the same mean in six decimals.
        latency = self.name.endswith("_lat")
        report = ["--output=latency"] if latency else ["--output=message_rate", "-N"]
        command = [self.name, "-d", "softhca0", "-F", *report]
        figure = last_number(run_pair(command, job))
        return figure * 1e3 if latency else 1e3 / figure


@dataclass(frozen=True)
class Ucx:
    """A test of ucx_perftest over shared memory. Gives nanoseconds per message."""

    name: str
    on_device = False

    def run(self, job: Job) -> float:
        command = ["env", "UCX_TLS=sm,self", "ucx_perftest", "-t", self.name, "-f", "-v"]
        lines = [line for line in run_pair(command, job).splitlines() if "," in line]
        # The rate is over the whole run. In a ping-pong it counts each way as a message.
        return 1e9 / float(next(csv.DictReader(lines[-2:]))["overall_mr"])


@dataclass(frozen=True)
class Own:
    """A test of one of the C programs in this folder. Gives the figure that it prints."""

    program: str
    name: str
    on_device: bool

    def run(self, job: Job) -> float:
        numbers = (job.size, job.iterations, job.client_cpu, job.server_cpu)
        program = str(TARGET / "benches" / self.program)
        with started([*job.client_launcher, program, self.name, *map(str, numbers)]) as process:
            return last_number(output_of(process))


Program = Perftest | Ucx | Own


def run_pair(command: list[str], job: Job) -> str:
    """Runs a server and then its client, and returns what the client printed."""
    port = free_port()
    command = [*command, "-s", str(job.size), "-n", str(job.iterations), "-p", str(port)]
    as_server = ["taskset", "-c", str(job.server_cpu), *job.server_launcher, *command]
    as_client = ["taskset", "-c", str(job.client_cpu), *job.client_launcher, *command, "127.0.0.1"]
    with started(as_server) as server:
        deadline = time.monotonic() + TIMEOUT_S
        while not is_listening(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise BenchError(f"{' '.join(command)} did not listen:\n{output_of(server)}")
            time.sleep(0.01)
        with started(as_client) as client:
            output = output_of(client)
        output_of(server)
    return output


@contextlib.contextmanager
def started(command: list[str]) -> Iterator[subprocess.Popen[str]]:
    """Starts a command, and ends it and its children if the block is left early."""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def output_of(process: subprocess.Popen[str]) -> str:
    try:
        output, _ = process.communicate(timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired as timeout:
        raise BenchError(str(timeout)) from None
    if process.returncode != 0:
        raise BenchError(f"{process.args!r} ended with status {process.returncode}:\n{output}")
    return output


def last_number(output: str) -> float:
    try:
        return float(output.split()[-1])
    except (IndexError, ValueError):
        raise BenchError(f"expected a figure at the end of:\n{output}") from None


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    """Looks the port up, since these servers take any connection for their one client."""
    listen = "0A"
    return any(
        fields[1].endswith(f":{port:04X}") and fields[3] == listen
        for table in Path("/proc/net").glob("tcp*")
        for fields in map(str.split, table.read_text().splitlines())
    )
