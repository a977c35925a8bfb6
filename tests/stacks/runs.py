"""What each stack runs. A run checks its data, and returns the bytes that must have crossed."""

import re
import shlex
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from nodes import TOP, Failure, Node, Process, wait_until

STACKS = TOP / "target/stacks"
HERE = Path(__file__).parent
PORT = 18515
Command = list[str | Path]


@dataclass
class Run:
    title: str
    # Takes the first node and the last, which may be the same.
    function: Callable[[Node, Node], int]
    nodes: tuple[int, ...] = (1, 2)
    variables: dict[str, str] = field(default_factory=dict)


def on_efa(title: str, function: Callable[[Node, Node], int], rnr: bool = True) -> list[Run]:
    """A run with `--efa`, and the same with faults."""
    fault = "relaxed,rnr=20%" if rnr else "relaxed"
    efa = {"SOFTHCA_EFA": "1"}
    return [
        Run(f"`--efa`: {title}", function, variables=efa),
        Run(f"with `--fault {fault}`", function, variables=efa | {"SOFTHCA_FAULT": fault}),
    ]


def version(stack: str) -> str:
    if stack == "perftest":
        printed = subprocess.run(["ib_write_bw", "--version"], capture_output=True, text=True)
        return f"perftest, `--version` {printed.stdout.split()[-1]}"
    if stack == "nixl":
        record = next((STACKS / stack).glob("lib/*/site-packages/nixl_cu12-*.dist-info")).stem
    else:
        package = stack.partition("-")[0]
        record = next((STACKS / stack).glob(f"conda-meta/{package}-[0-9]*.json")).stem
    return " ".join(record.split("-")[:2])


def find(pattern: str, output: str) -> list[str]:
    if not (found := re.findall(pattern, output, re.MULTILINE)):
        raise Failure(f"no output matches {pattern}")
    return found


def serve(node: Node, command: Command) -> Process:
    server = node.start(*command)
    wait_until("the server listens", lambda: server.has_ended() or node.is_listening(PORT))
    return server


def nixl(first: Node, last: Node, ending: str, settings: str = "") -> int:
    command: Command = ["env", *settings.split(), STACKS / "nixl/bin/python"]
    command.append(HERE / "nixl_transfer.py")
    arguments = [first.address, str(PORT), ending]
    target = serve(first, [*command, "target", *arguments])
    output = last.start(*command, "initiator", *arguments).finish(target)
    return int(find(r"^checked (\d+) bytes", output)[0])


def ucx(first: Node, last: Node, settings: str = "") -> int:
    env: Command = ["env", *settings.split()]
    tools = STACKS / "ucx/bin"
    info = first.start(*env, "UCX_LOG_LEVEL=debug", tools / "ucx_info", "-p", "-u", "t").finish()
    if "could not create UCP registration cache" in info:
        raise Failure("UCX has no registration cache")
    find("DEBUG.*rcache", info)

    size, iterations = 1 << 20, 64
    # -q checks the data.
    demo = [*env, tools / "io_demo", "-q", "-p", str(PORT), "-d", str(size)]
    server = serve(first, demo)
    client = [*demo, "-o", "read,write", "-w", "4", "-c", "1", "-i", str(iterations), first.address]
    last.start(*client).finish()
    server.has_ended()
    return size * iterations


def ucx_srd(first: Node, last: Node) -> int:
    size, iterations = 1 << 18, 100
    command: Command = ["env", "UCX_TLS=srd", STACKS / "ucx/bin/ucx_perftest", "-p", str(PORT)]
    server = serve(first, command)
    command += f"-t tag_bw -s {size} -n {iterations} -w 10 {first.address}".split()
    last.start(*command).finish(server)
    return size * iterations


def remote_shell(node: Node) -> Path:
    """Stands in for ssh, which starts the other node's daemon with a fresh environment."""
    # The launcher cannot see the other node's namespaces, so the command is left in a file.
    shell = node.folder / "ssh"
    shell.write_text(
        "#!/bin/sh\n"
        'while [ "${1#-}" != "$1" ]; do shift; done; shift\n'
        f"cd {shlex.quote(str(node.folder))}\n"
        'echo "$*" >draft && mv draft remote\n'
        "until [ -e ended ]; do sleep 0.1; done\n"
    )
    shell.chmod(0o755)
    return shell


def mpi(first: Node, last: Node, launcher: Command, program: Path) -> int:
    job = first.start(*launcher, "-n", "2", program)
    remote = last.folder / "remote"
    wait_until("the launcher starts its daemon", lambda: job.has_ended() or remote.exists())
    daemon = last.start("sh", "-c", "sh remote; touch ended")
    counts = find(r"^rank \d checked (\d+) bytes", job.finish(daemon))
    if len(counts) != 2:
        raise Failure("a rank did not finish")
    return sum(map(int, counts))


def mpich(first: Node, last: Node, settings: str = "") -> int:
    tools = STACKS / "mpich/bin"
    launcher: Command = ["env", *settings.split(), tools / "mpiexec", "-launcher", "ssh"]
    launcher += ["-launcher-exec", remote_shell(last), "-hosts", f"{first.name},{last.name}"]
    return mpi(first, last, launcher, tools / "mpi_exchange")


def openmpi(first: Node, last: Node, flags: str = "") -> int:
    tools = STACKS / "openmpi/bin"
    launcher: Command = [tools / "mpirun", "--allow-run-as-root", "--bind-to", "none"]
    launcher += ["--prtemca", "plm_ssh_agent", remote_shell(last)]
    launcher += ["--host", f"{first.name},{last.name}", *flags.split()]
    return mpi(first, last, launcher, tools / "mpi_exchange")


def libfabric(
    first: Node, last: Node, provider: str, endpoint: str, size: int, stack: str = "libfabric"
) -> int:
    iterations = (16 << 20) // max(size, 16 << 10)
    # conda-forge has the library alone, so the system's program runs on it. -c checks the data.
    command: Command = ["env", f"LD_LIBRARY_PATH={STACKS}/{stack}/lib"]
    # Against rxm's own race at shutdown: see docs/programs.md.
    command.append("FI_OFI_RXM_CM_PROGRESS_INTERVAL=1000000")
    linked = first.start(*command, "ldd", "/usr/bin/fi_pingpong").finish()
    find(re.escape(f"{STACKS}/{stack}/lib/libfabric.so"), linked)
    command += f"fi_pingpong -c -p {provider} -e {endpoint} -S {size} -I {iterations}".split()
    server = serve(first, [*command, "-B", str(PORT)])
    last.start(*command, "-P", str(PORT), first.address).finish(server)
    return 2 * size * iterations


def perftest(first: Node, last: Node, line: str, checked: bool = True) -> int:
    size, iterations = 65536, 1000
    command: Command = [*line.split(), "-F", "-n", str(iterations)]
    # perftest checks nothing, but can keep its buffer in a file. It fills that at random, and
    # moves data between the client's first half and the server's second.
    files = [first.folder / "server", last.folder / "client"]
    for file in files:
        file.write_bytes(bytes(2 * size))
    server, client = ([*command, f"--mmap={file}"] if checked else command for file in files)
    started = serve(first, server)
    find(rf"^ *{size} +{iterations} ", last.start(*client, first.address).finish(started))
    there, here = files[0].read_bytes()[size:], files[1].read_bytes()[:size]
    if checked and (there != here or not any(here)):
        raise Failure("the two buffers differ")
    return size * iterations


RC = "UCX_TLS=rc"
NO_EFA = "UCX_MODULES=^efa"
RELOC = "UCX_MEM_MMAP_HOOK_MODE=reloc"
OFI = "MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=verbs"
ANY_UCX = "--mca pml_ucx_tls any --mca pml_ucx_devices any"
OVER_EFA = "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include efa --mca btl ^sm,tcp"
OVER_SRD = f"--mca pml ucx {ANY_UCX} -x UCX_TLS=srd,self"

# On one node, UCX and MPI rightly choose shared memory, unless told otherwise.
RUNS = {
    "nixl": [
        # The wheel crashes in `exit`, with or without softhca, if it has found the system's libefa.
        Run("WRITE and READ of host memory", partial(nixl, ending="_exit"), (2,)),
        Run(f"with `{NO_EFA}`", partial(nixl, ending="exit", settings=NO_EFA), (2,)),
        Run(f"with `{RC} {NO_EFA}`", partial(nixl, ending="exit", settings=f"{RC} {NO_EFA}")),
    ],
    "ucx": [
        Run("`io_demo -q`", ucx, (2,)),
        Run(f"with `{RELOC}`", partial(ucx, settings=RELOC), (2,)),
        Run(f"with `{RC}`", partial(ucx, settings=RC)),
        *on_efa("`ucx_perftest` on `srd`, data not checked", ucx_srd),
    ],
    "mpich": [
        Run("messages, `MPI_Put` and `MPI_Allreduce`", mpich, (2,)),
        Run(f"with `{RELOC}`", partial(mpich, settings=RELOC), (2,)),
        Run(f"with `{OFI}`", partial(mpich, settings=OFI), (2,)),
    ],
    "openmpi": [
        Run("messages, `MPI_Put` and `MPI_Allreduce`", openmpi, (2,)),
        Run(f"with `{ANY_UCX}`", partial(openmpi, flags=ANY_UCX), (2,)),
        *on_efa("over libfabric's `efa`", partial(openmpi, flags=OVER_EFA)),
        *on_efa("over UCX's `srd`", partial(openmpi, flags=OVER_SRD)),
    ],
    "libfabric": [
        Run(
            f"`fi_pingpong -c -p '{provider}' -e {endpoint}`",
            partial(libfabric, provider=provider, endpoint=endpoint, size=size),
        )
        for provider, endpoint, size in [
            ("verbs", "msg", 1 << 20),
            ("verbs;ofi_rxm", "rdm", 1 << 20),
            ("verbs", "dgram", 512),
        ]
    ]
    + [
        run
        for endpoint, size in [("rdm", 64), ("rdm", 8192), ("dgram", 8192)]
        for run in on_efa(
            f"`fi_pingpong -c -p efa -e {endpoint} -S {size}`",
            partial(libfabric, provider="efa", endpoint=endpoint, size=size),
            rnr=endpoint != "dgram",
        )
    ],
    # Later releases have a bug that fails this: see docs/unconnected.md.
    "libfabric-2.4": on_efa(
        "`fi_pingpong -c -p efa -e rdm -m tagged -S 1048576`",
        partial(
            libfabric, provider="efa", endpoint="rdm -m tagged", size=1 << 20, stack="libfabric-2.4"
        ),
    ),
    "perftest": [
        Run(
            "`ib_write_bw`, data not checked", partial(perftest, line="ib_write_bw", checked=False)
        ),
        *(
            Run(f"`{line} --mmap=FILE`", partial(perftest, line=line))
            for line in ["ib_write_bw", "ib_read_bw", "ib_send_bw", "ib_write_bw -R"]
        ),
    ],
}
