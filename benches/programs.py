"""Runs each kind of program once, pinned to its cores, and reads its figures from its output."""

import contextlib
import csv
import enum
import itertools
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

TARGET = Path(__file__).resolve().parent.parent / "target"
SOFTHCA = str(TARGET / os.environ.get("SOFTHCA_PROFILE", "release") / "softhca")
TIMEOUT_S = 90
TRIES = 10


class BenchError(Exception):
    """A program failed, hung, or printed no figure."""


class Way(enum.Enum):
    """How a peer reaches the program's memory. The value has the client's and the server's flag."""

    MAPPED = ("--adopt=auto", "--adopt=auto")
    COPIED = ("--adopt=never", "--adopt=never")
    PACKETS = ("--wire", "--wire")
    WIRE = ("--addr=127.0.0.2", "--addr=127.0.0.3")

    def __str__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Job:
    """One run of a program. One that does not use softhca has no way."""

    size: int
    iterations: int
    cpus: tuple[int, int]
    way: Way | None
    wrapper: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    client_flags: tuple[str, ...] = ()

    def launcher(self, side: int) -> list[str]:
        """What to put before the client (0) or the server (1) to run it on the device."""
        flags = ["--fabric=bench", *self.flags, *(() if side else self.client_flags)]
        run = [SOFTHCA, "run", *flags, self.way.value[side], "--"] if self.way else []
        return [*run, *self.wrapper]


@dataclass(frozen=True)
class Threaded:
    """A stock program with a second thread, which is "idle" or "busy"."""

    program: "Perftest | Ucx"
    kind: str = "idle"

    @property
    def name(self) -> str:
        return f"{self.program.name}, {self.kind} thread"

    @property
    def on_device(self) -> bool:
        return self.program.on_device

    def run(self, job: Job) -> list[float]:
        script = 'export LD_PRELOAD="$LD_PRELOAD $1" BENCH_THREAD="$2"; shift 2; exec "$@"'
        wrapper = ("sh", "-c", script, "sh", str(TARGET / "benches" / "threads.so"), self.kind)
        return self.program.run(replace(job, wrapper=wrapper))


@dataclass(frozen=True)
class OneCore:
    """A program with both of its sides on one core."""

    program: "Perftest | Own"

    @property
    def name(self) -> str:
        return f"{self.program.name}, one core"

    @property
    def on_device(self) -> bool:
        return self.program.on_device

    def run(self, job: Job) -> list[float]:
        return self.program.run(replace(job, cpus=(job.cpus[0], job.cpus[0])))


@dataclass(frozen=True)
class Perftest:
    """A stock perftest program. Gives nanoseconds per message."""

    name: str
    on_device = True

    def run(self, job: Job) -> list[float]:
        return [run_perftest(self.name, ["-d", "softhca0"], job)]


@dataclass(frozen=True)
class Srd:
    """The same with SRD, on `--efa`."""

    program: str
    on_device = True

    @property
    def name(self) -> str:
        return f"{self.program} -c SRD"

    def run(self, job: Job) -> list[float]:
        device = ["-d", "softhca0", "-c", "SRD", "-x", "0"]
        return [run_perftest(self.program, device, replace(job, flags=("--efa",)))]


@contextlib.contextmanager
def behind_a_back_end(job: Job) -> Iterator[tuple[Job, int]]:
    """Makes the client a front end. Also gives the listener, which has the server's core."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/rdma.sock"
        command = [SOFTHCA, "vhost-user", "--fabric=bench", f"--socket={path}"]
        with started(["taskset", "-c", str(job.cpus[1]), *command]) as listener:
            if not listener.stdout or "serving" not in (line := listener.stdout.readline()):
                raise BenchError(f"the back end did not start: {line}{output_of(listener)}")
            yield replace(job, client_flags=(f"--vhost-user={path}",)), listener.pid


@dataclass(frozen=True)
class Virtio:
    """ib_write_bw through the virtqueues, to an ordinary server, which sleeps."""

    depth: int
    on_device = True

    @property
    def name(self) -> str:
        return f"ib_write_bw -t {self.depth}, vhost-user"

    def run(self, job: Job) -> list[float]:
        with behind_a_back_end(job) as (front, _):
            return [run_perftest("ib_write_bw", ["-d", "softhca0", "-t", str(self.depth)], front)]


@dataclass(frozen=True)
class IdleBackEnd:
    """The share of a core that a back end uses while its guest waits for a client."""

    name = "vhost-user back end"
    on_device = True

    def run(self, job: Job) -> list[float]:
        server = ["ibv_rc_pingpong", "-d", "softhca0", "-p", str(port := free_port())]
        with behind_a_back_end(job) as (front, listener), started([*front.launcher(0), *server]):
            deadline = time.monotonic() + TIMEOUT_S
            while not is_listening(port) and time.monotonic() < deadline:
                time.sleep(0.05)
            child = Path(f"/proc/{listener}/task/{listener}/children").read_text().strip()
            threads = list(Path(f"/proc/{child}/task").glob("*/schedstat"))
            before = sum(int(thread.read_text().split()[0]) for thread in threads)
            time.sleep(job.iterations / 1e6)
            after = sum(int(thread.read_text().split()[0]) for thread in threads)
            return [(after - before) / 1e3 / job.iterations]


@dataclass(frozen=True)
class SoftRoce:
    """The same on the kernel's rxe0."""

    program: str
    name = "Soft-RoCE"
    on_device = False

    def run(self, job: Job) -> list[float]:
        # The GID of its IPv4 address.
        return [run_perftest(self.program, ["-d", "rxe0", "-x", "1"], job)]


def run_perftest(program: str, device: list[str], job: Job) -> float:
    # The usual report rounds latency to 10 ns. --output gives the same mean in six decimals.
    latency = program.endswith("_lat")
    report = ["--output=latency"] if latency else ["--output=message_rate", "-N"]
    for _ in range(TRIES):
        output = run_pair([program, *device, "-F", *report], job)
        # If it is disturbed while it measures the CPU's clock, it has no figure to give.
        if "Correlation coefficient" not in output:
            figure = numbers_in(output)[-1]
            return figure * 1e3 if latency else 1e3 / figure
    raise BenchError(f"the machine is too busy for {program} to measure its clock:\n{output}")


@dataclass(frozen=True)
class Ucx:
    """A test of ucx_perftest. Gives nanoseconds per message."""

    test: str
    transports: str = "sm,self"

    @property
    def name(self) -> str:
        return f"UCX {self.test} on {self.transports.split(',')[0]}"

    @property
    def on_device(self) -> bool:
        return "verbs" in self.transports

    def run(self, job: Job) -> list[float]:
        device = "softhca0:1" if self.on_device else "lo"
        settings = [f"UCX_TLS={self.transports}"]
        if not self.transports.startswith("sm"):
            settings.append(f"UCX_NET_DEVICES={device}")
        warm_up = str(min(job.iterations // 10 + 1, 10_000))
        command = ["env", *settings, "ucx_perftest", "-t", self.test, "-w", warm_up, "-f", "-v"]
        lines = [line for line in run_pair(command, job).splitlines() if "," in line]
        # The rate is over the whole run. In a ping-pong it counts each way as a message.
        return [1e9 / float(next(csv.DictReader(lines[-2:]))["overall_mr"])]


@dataclass(frozen=True)
class Libfabric:
    """fi_pingpong on a provider's connected endpoints. Gives nanoseconds per message."""

    provider: str

    @property
    def name(self) -> str:
        return f"fi_pingpong on {self.provider}"

    @property
    def on_device(self) -> bool:
        return self.provider == "verbs"

    def run(self, job: Job) -> list[float]:
        command = ["fi_pingpong", "-p", self.provider, "-e", "msg"]
        output = run_pair(command, job, Flags("-S", "-I", "-P", "-B"))
        # The last two columns are usec/xfer and its inverse.
        return [numbers_in(output)[-2] * 1e3]


@dataclass(frozen=True)
class AllReduce:
    """Open MPI with four ranks on the two cores. Gives nanoseconds per MPI_Allreduce."""

    on_device: bool

    @property
    def name(self) -> str:
        return f"Open MPI on {'UCX rc_verbs' if self.on_device else 'its shared memory'}"

    def run(self, job: Job) -> list[float]:
        verbs = "--mca btl self --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any"
        verbs += " -x UCX_TLS=rc_verbs,ud_verbs,self -x UCX_NET_DEVICES=softhca0:1"
        mpirun = "mpirun -n 4 --allow-run-as-root --oversubscribe --bind-to none"
        mpirun += " --mca mpi_yield_when_idle 1 "
        mpirun += verbs if self.on_device else "--mca pml ob1 --mca btl self,vader"
        pinned = ["taskset", "-c", ",".join(map(str, job.cpus)), *job.launcher(0)]
        program = [str(TARGET / "benches" / "all_reduce"), str(job.size), str(job.iterations)]
        with started([*pinned, *mpirun.split(), *program]) as process:
            return numbers_in(output_of(process))


@dataclass(frozen=True)
class Own:
    """A test of one of the C programs in this folder. Gives the figures that it prints."""

    program: str
    name: str
    on_device: bool

    def run(self, job: Job) -> list[float]:
        numbers = (job.size, job.iterations, *job.cpus)
        command = [str(TARGET / "benches" / self.program), self.name, *map(str, numbers)]
        # A service of its own, whose memory no earlier run has grown.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as runtime_dir:
            private = ["env", f"SOFTHCA_RUNTIME_DIR={runtime_dir}"]
            with started([*private, *job.launcher(0), *command]) as process:
                return numbers_in(output_of(process))


Stock = Perftest | Srd | Virtio | SoftRoce | Ucx | Libfabric | AllReduce
Program = Stock | Own | Threaded | OneCore | IdleBackEnd


class Flags(NamedTuple):
    """How a program spells its options."""

    size: str = "-s"
    iterations: str = "-n"
    client_port: str = "-p"
    server_port: str = "-p"


USUAL_FLAGS = Flags()


def run_pair(command: list[str], job: Job, flags: Flags = USUAL_FLAGS) -> str:
    """Runs a server and then its client, and returns what the client printed."""
    port = free_port()
    command = [*command, flags.size, str(job.size), flags.iterations, str(job.iterations)]
    as_client, as_server = (
        ["taskset", "-c", str(job.cpus[side]), *job.launcher(side), *command, flag, str(port)]
        for side, flag in enumerate([flags.client_port, flags.server_port])
    )
    with started(as_server) as server:
        deadline = time.monotonic() + TIMEOUT_S
        while not is_listening(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise BenchError(f"{' '.join(command)} did not listen:\n{output_of(server)}")
            time.sleep(0.01)
        with started([*as_client, "127.0.0.1"]) as client:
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


def numbers_in(output: str) -> list[float]:
    """The numbers with which the output ends."""
    last = re.search(r"(\s+-?\d+(\.\d+)?)+\Z", f" {output.rstrip()}")
    if not last:
        raise BenchError(f"expected a figure at the end of:\n{output}")
    return [float(word) for word in last[0].split()]


def free_port() -> int:
    """One that is free on every address, as the servers listen on all."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    """Looks the port up, since these servers take any connection for their one client."""
    listening = "0A"
    for table in Path("/proc/net").glob("tcp*"):
        with table.open() as lines:
            # Listeners come first. Thousands of closed connections may follow.
            for fields in map(str.split, itertools.islice(lines, 1, None)):
                if fields[3] != listening:
                    break
                if fields[1].endswith(f":{port:04X}"):
                    return True
    return False
