"""Hosts made of namespaces, each with its own fabric, joined by a veth pair."""

import contextlib
import json
import os
import shlex
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
SOFTHCA = str(TOP / "target" / os.environ.get("SOFTHCA_PROFILE", "release") / "softhca")
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
TIMEOUT_S = 120
ADDRESSES = ["192.0.2.1", "192.0.2.2"]

# Stacks choose shared memory for a peer with the same boot id or host name. The first process of a
# PID namespace takes all others with it when it ends, which it does when its input closes.
BOOT = """
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /dev/shm
mount --bind boot_id /proc/sys/kernel/random/boot_id
mount --bind ../hosts /etc/hosts
hostname "$1"
ip link set lo up
echo ready
exec cat
"""


class Failure(Exception):
    pass


def wait_until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(f"waited {TIMEOUT_S} s until {what}")
        time.sleep(0.05)


class Process:
    def __init__(self, command: list[str], environment: dict[str, str], log: Path) -> None:
        self.log = log
        with log.open("w") as file:
            print("$", shlex.join(command), file=file, flush=True)
            self.popen = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )

    def output(self) -> str:
        return self.log.read_text(errors="replace").partition("\n")[2]

    def has_ended(self) -> bool:
        """Raises if it has failed."""
        if status := self.popen.poll():
            raise Failure(f"exit status {status} in {self.log.name}")
        return status is not None

    def finish(self, *others: "Process") -> str:
        """Waits for all to succeed, or for one to fail. Returns this one's output."""
        wait_until("it ended", lambda: all([each.has_ended() for each in (self, *others)]))
        return self.output()


class Node:
    def __init__(self, cleanup: contextlib.ExitStack, folder: Path, logs: Path, address: str):
        self.name, self.folder, self.logs, self.address = folder.name, folder, logs, address
        self.started: list[Process] = []
        # Nothing of the caller's, so that every stack has its default settings.
        self.environment = {"PATH": SYSTEM_PATH, "HOME": str(folder), "TMPDIR": str(folder)}
        self.environment["SOFTHCA_RUNTIME_DIR"] = str(folder / "run")
        folder.mkdir()
        (folder / "boot_id").write_text(f"{uuid.uuid4()}\n")
        unshare = "unshare --net --uts --ipc --pid --mount-proc --kill-child sh -ec"
        cleanup.callback(self.reap)
        init = subprocess.Popen(
            [*unshare.split(), BOOT, "sh", self.name],
            cwd=folder,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        cleanup.enter_context(init)
        if not init.stdout or not init.stdout.readline():
            raise Failure("cannot make namespaces")
        self.pid = init.pid
        self.enter = f"nsenter -t {init.pid} --net --uts --ipc --mount --wd".split()
        self.enter.append(f"--pid=/proc/{init.pid}/ns/pid_for_children")
        self.launcher = [*self.enter, SOFTHCA, "run", "--netdev", "eth0", "--"]

    def reap(self) -> None:
        for process in self.started:
            process.popen.wait(TIMEOUT_S)

    def ask(self, *command: str) -> str:
        """Runs a command with no device."""
        return subprocess.check_output(
            [*self.enter, *command], env=self.environment, text=True, timeout=TIMEOUT_S
        )

    def start(self, *command: str | Path) -> Process:
        """Starts a command under `softhca run`."""
        log = self.logs / f"{self.name}-{len(self.started)}.log"
        self.started.append(Process([*self.launcher, *map(str, command)], self.environment, log))
        return self.started[-1]

    def counters(self) -> dict[str, int]:
        status = json.loads(self.ask(SOFTHCA, "status", "--json", "--netdev", "eth0"))
        return dict(status["counters"])

    def is_listening(self, port: int) -> bool:
        by_cm = self.folder.glob(f"run/*/cm/listeners/*:{port}")
        return any(by_cm) or bool(self.ask("ss", "-Hltn", f"sport = {port}"))

    def bring_up(self) -> None:
        wait_until("the link is up", lambda: "state UP" in self.ask("ip", "link", "show", "eth0"))
        # The counters last as long as the service, which this keeps alive.
        watcher = self.start("stdbuf", "-oL", "ibv_asyncwatch")
        wait_until("the device opens", lambda: watcher.has_ended() or watcher.output())


@contextlib.contextmanager
def cluster(count: int, logs: Path, variables: dict[str, str]) -> Iterator[list[Node]]:
    """One node or two. Whatever runs on them has `variables`, and ends with the block."""
    with contextlib.ExitStack() as cleanup:
        # Not under TMPDIR: the paths of sockets must be short.
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        names = {f"node{index + 1}": address for index, address in enumerate(ADDRESSES)}
        hosts = "".join(f"{address} {name}\n" for name, address in names.items())
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{hosts}")
        nodes = [Node(cleanup, folder / name, logs, address) for name, address in names.items()]
        pair = f"ip link add eth0 netns {nodes[0].pid} type veth peer eth0 netns {nodes[1].pid}"
        subprocess.run(
            ["nsenter", "-t", str(nodes[0].pid), "--net", *pair.split()],
            env={"PATH": SYSTEM_PATH},
            check=True,
        )
        for node in nodes:
            node.environment |= variables
            node.ask("ip", "address", "add", f"{node.address}/24", "dev", "eth0")
            node.ask("ip", "link", "set", "eth0", "addrgenmode", "none", "up")
        for node in nodes[:count]:
            node.bring_up()
        yield nodes[:count]
