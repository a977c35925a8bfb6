"""What the benchmark compares. To add a row, add a line to ROWS."""

import enum
from dataclasses import dataclass

from programs import Own, Perftest, Program, Ucx, Way


class Unit(enum.Enum):
    LATENCY = "ns"
    BANDWIDTH = "GB/s"
    RATE = "M/s"
    MEMORY = "MiB"
    CPU = "% CPU"

    def convert(self, figure: float, size: int) -> float:
        """Takes what a program gave, of which less is always better."""
        match self:
            case Unit.LATENCY:
                return figure
            case Unit.BANDWIDTH:
                return size / figure
            case Unit.RATE:
                return 1e3 / figure
            case Unit.MEMORY:
                return figure / 2**20
            case Unit.CPU:
                return figure * 100

    @property
    def more_is_better(self) -> bool:
        return self in (Unit.BANDWIDTH, Unit.RATE)


@dataclass(frozen=True)
class Load:
    unit: Unit
    size: int
    iterations: int


@dataclass(frozen=True)
class Row:
    """softhca's figure, on each way, over that of `against`."""

    name: str
    load: Load
    ours: Program
    against: Program | None
    # The worst ratio that meets the goal; with nothing to compare with, the worst figure.
    mapped: float | None = None
    copied: float | None = None
    wire: float | None = None
    ways: tuple[Way, ...] = (Way.MAPPED, Way.COPIED)

    def target(self, way: Way) -> float | None:
        return {Way.MAPPED: self.mapped, Way.COPIED: self.copied, Way.WIRE: self.wire}[way]


def floor(test: str) -> Own:
    return Own("floors", test, on_device=False)


def verbs(test: str) -> Own:
    return Own("verbs", test, on_device=True)


def wire_row(name: str, load: Load, program: str, against: str, target: float | None = None) -> Row:
    """Between two loopback addresses, beside a test of sockets.c."""
    sockets = Own("sockets", against, on_device=False)
    return Row(name, load, Perftest(program), sockets, wire=target, ways=(Way.WIRE,))


LATENCY = Load(Unit.LATENCY, 8, 500_000)
BANDWIDTH = Load(Unit.BANDWIDTH, 65536, 200_000)
RATE = Load(Unit.RATE, 8, 5_000_000)
WIRE_LATENCY = Load(Unit.LATENCY, 8, 50_000)
WIRE_BANDWIDTH = Load(Unit.BANDWIDTH, 65536, 30_000)
IDLE_MEMORY = Load(Unit.MEMORY, 0, 1)
IDLE_CPU = Load(Unit.CPU, 0, 1_000_000)

ROWS = [
    Row("write-lat", LATENCY, Perftest("ib_write_lat"), Ucx("ucp_put_lat"), mapped=1.6),
    Row("write-lat-floor", LATENCY, Perftest("ib_write_lat"), floor("cache_line")),
    Row("send-lat", LATENCY, Perftest("ib_send_lat"), Ucx("tag_lat"), mapped=1.3),
    Row("write-bw", BANDWIDTH, Perftest("ib_write_bw"), floor("memcpy"), mapped=0.8),
    Row("write-bw-vm", BANDWIDTH, Perftest("ib_write_bw"), floor("process_vm_writev"), copied=0.85),
    Row("send-bw", BANDWIDTH, Perftest("ib_send_bw"), Ucx("tag_bw"), mapped=2),
    Row("write-rate", RATE, Perftest("ib_write_bw"), Ucx("ucp_put_bw"), mapped=0.5),
    Row("notify-lat", LATENCY, verbs("write_notify"), verbs("write_with_imm"), mapped=1),
    Row("builder-rate", RATE, verbs("builders"), verbs("post_send"), mapped=1),
    wire_row("wire-lat", WIRE_LATENCY, "ib_send_lat", "udp_ping_pong", 1.5),
    wire_row("wire-lat-tcp", WIRE_LATENCY, "ib_send_lat", "tcp_ping_pong"),
    wire_row("wire-bw", WIRE_BANDWIDTH, "ib_write_bw", "udp_stream", 0.5),
    wire_row("wire-bw-tcp", WIRE_BANDWIDTH, "ib_write_bw", "tcp_stream"),
    Row("idle-memory", IDLE_MEMORY, verbs("idle_memory"), None, mapped=10, ways=(Way.MAPPED,)),
    Row("idle-cpu", IDLE_CPU, verbs("idle_cpu"), None, mapped=0.05, ways=(Way.MAPPED,)),
]
