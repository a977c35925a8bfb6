"""What the benchmark measures. To add a row, add a line to a table."""

from measure import Unit
from plots import Plot, Series
from programs import (
    AllReduce,
    IdleBackEnd,
    Libfabric,
    OneCore,
    Own,
    Perftest,
    Program,
    SoftRoce,
    Srd,
    Threaded,
    Ucx,
    Virtio,
    Way,
)
from tables import LOCAL, Growth, Load, Row, Table

KIB, MIB = 1 << 10, 1 << 20

LATENCY = Load(Unit.TIME, 8, 300_000, copied_iterations=30_000)
BANDWIDTH = Load(Unit.BANDWIDTH, 64 * KIB, 50_000, copied_iterations=15_000)
RATE = Load(Unit.RATE, 8, 3_000_000, copied_iterations=60_000)
# For many time slices, so that both programs have to share their core.
LONG_RATE = Load(Unit.RATE, 8, 20_000_000)
SLOW_LATENCY = Load(Unit.TIME, 8, 30_000)
WIRE_BANDWIDTH = Load(Unit.BANDWIDTH, 64 * KIB, 20_000)
QP_MEMORY = Load(Unit.MEMORY, 8, 10_000, index=2)

WRITE_LAT, SEND_LAT = Perftest("ib_write_lat"), Perftest("ib_send_lat")
WRITE_BW, READ_BW, SEND_BW = Perftest("ib_write_bw"), Perftest("ib_read_bw"), Perftest("ib_send_bw")
CM_CYCLE = Own("connections", "cm_cycle", on_device=True)
CM_HOLD = Own("connections", "cm_hold", on_device=True)
TCP_CYCLE = Own("connections", "tcp_cycle", on_device=False)
# For programs that move too little data to have their pages mapped.
ONLY_COPIED = (Way.COPIED,)
ONE_HOST = (*LOCAL, Way.PACKETS)


def floor(test: str) -> Own:
    return Own("floors", test, on_device=False)


def sockets(test: str) -> Own:
    return Own("sockets", test, on_device=False)


def verbs(test: str) -> Own:
    return Own("verbs", test, on_device=True)


def unconnected(test: str) -> Own:
    return Own("unconnected", test, on_device=True)


def scale(test: str) -> Own:
    return Own("scale", test, on_device=True)


def wire(name: str, load: Load, ours: Program, against: str, target: float | None = None) -> Row:
    """Between two loopback addresses, beside a test of sockets.c."""
    return Row(name, load, ours, sockets(against), target=target, ways=(Way.WIRE,))


def threaded(name: str, load: Load, ours: Perftest, against: Program, target: float) -> Row:
    return Row(f"threaded-{name}", load, Threaded(ours), against, mapped=target, ways=(Way.MAPPED,))


def all_reduce(name: str, size: int, iterations: int) -> Row:
    return Row(name, Load(Unit.TIME, size, iterations), AllReduce(True), AllReduce(False))


def cycles(name: str, unit: Unit, index: int, most: float, against: Program | None = None) -> Row:
    load = Load(unit, 8, 10_000, index=index)
    return Row(name, load, CM_CYCLE, against, target=most, ways=ONLY_COPIED)


def idle(name: str, load: Load, test: str, most: float) -> Row:
    """With no region, there is no way to choose."""
    return Row(name, load, verbs(test), target=most, ways=(Way.MAPPED,))


def registration(name: str, test: str, size: int, regions: int, most: float | None = None) -> Row:
    """With the default way alone, since adoption waits for a region to be used."""
    load = Load(Unit.TIME, size, regions)
    return Row(f"register-{name}", load, scale(test), target=most, ways=(Way.MAPPED,))


def emulated(name: str, load: Load, program: Perftest) -> Row:
    return Row(f"rxe-{name}", load, program, SoftRoce(program.name), ways=ONE_HOST)


def on_each_way(program: Perftest) -> list[Series]:
    return [Series(f"softhca, {way}", program, way) for way in (*LOCAL, Way.WIRE)]


TABLES = [
    Table("threads", 6, [
        threaded("write-lat", LATENCY, WRITE_LAT, Ucx("ucp_put_lat"), 1.25),
        threaded("send-lat", LATENCY, SEND_LAT, Ucx("tag_lat"), 0.95),
        threaded("write-bw", BANDWIDTH, WRITE_BW, floor("memcpy"), 0.85),
        threaded("write-rate", RATE, WRITE_BW, WRITE_BW, 0.85),
        Row("busy-write-rate", LONG_RATE, Threaded(WRITE_BW, "busy"),
            Threaded(Ucx("ucp_put_bw"), "busy"), ways=(Way.MAPPED,)),
        Row("one-core-lat", SLOW_LATENCY, OneCore(SEND_LAT), OneCore(sockets("udp_ping_pong")),
            target=2),
    ]),
    Table("latency", 8, [
        Row("write-lat", LATENCY, WRITE_LAT, Ucx("ucp_put_lat"), mapped=1.25),
        Row("write-lat-floor", LATENCY, WRITE_LAT, floor("cache_line")),
        Row("send-lat", LATENCY, SEND_LAT, Ucx("tag_lat"), mapped=0.95),
        Row("notify-lat", LATENCY, verbs("write_notify"), verbs("write_with_imm"), mapped=1),
    ]),
    Table("throughput", 8, [
        Row("write-bw", BANDWIDTH, WRITE_BW, floor("memcpy"), mapped=0.9),
        Row("write-bw-vm", BANDWIDTH, WRITE_BW, floor("process_vm_writev"), copied=0.85),
        Row("read-bw", BANDWIDTH, READ_BW, floor("memcpy"), mapped=0.9),
        Row("send-bw", BANDWIDTH, SEND_BW, Ucx("tag_bw"), mapped=3),
        Row("write-rate", RATE, WRITE_BW, Ucx("ucp_put_bw"), mapped=1),
        Row("builder-rate", RATE, verbs("builders"), verbs("post_send"), mapped=1),
    ]),
    Table("wire", 5, [
        wire("wire-lat", SLOW_LATENCY, SEND_LAT, "udp_ping_pong", 1.4),
        wire("wire-lat-tcp", SLOW_LATENCY, SEND_LAT, "tcp_ping_pong"),
        wire("wire-bw", WIRE_BANDWIDTH, WRITE_BW, "udp_stream", 0.7),
        wire("wire-bw-tcp", WIRE_BANDWIDTH, WRITE_BW, "tcp_stream"),
    ]),
    Table("unconnected", 8, [
        Row("srd-lat", LATENCY, Srd("ib_send_lat"), SEND_LAT, mapped=1.3),
        Row("srd-read-bw", BANDWIDTH, Srd("ib_read_bw"), READ_BW, mapped=0.9),
        Row("ru-lat", LATENCY, unconnected("ru_send"), unconnected("rc_send"), mapped=1.3),
        Row("ru-write-bw", BANDWIDTH, unconnected("ru_write"), unconnected("rc_write"), mapped=0.9),
    ]),
    Table("virtio", 6, [
        Row("virtio-write-bw", BANDWIDTH, Virtio(128), floor("memcpy"), mapped=0.7,
            ways=(Way.MAPPED,)),
        # From posting to polling the completion, one request at a time.
        Row("virtio-write-lat", LATENCY, Virtio(1), target=2000, ways=(Way.MAPPED,)),
        Row("virtio-idle-cpu", Load(Unit.CPU, 0, 300_000), IdleBackEnd(), target=0.0005,
            ways=(Way.MAPPED,)),
    ]),
    Table("middleware", 3, [
        Row("ucx-lat", LATENCY, Ucx("tag_lat", "rc_verbs,ud_verbs"), Ucx("tag_lat"), mapped=2),
        Row("libfabric-lat", SLOW_LATENCY, Libfabric("verbs"), Libfabric("tcp")),
        all_reduce("allreduce-small", 8, 20_000),
        all_reduce("allreduce-large", MIB, 300),
    ]),
    Table("connections", 3, [
        cycles("connect", Unit.TIME, 0, 10, TCP_CYCLE),
        cycles("connect-memory", Unit.MEMORY, 1, 64 * KIB),
        cycles("connect-descriptors", Unit.COUNT, 2, 0),
    ]),
    Table("scale", 2, [
        Growth("scale-qps", scale("qps"), (1000, 10_000), "QPs", ONE_HOST),
        Growth("scale-regions", scale("regions"), (10_000, 100_000), "regions"),
        Growth("scale-processes", scale("processes"), (6, 60), "processes", ONE_HOST, pairs=True),
        Growth("scale-message", scale("message"), (100, 1024), "MiB", ONE_HOST),
        Growth("scale-listener", CM_HOLD, (1000, 10_000), "held", ONLY_COPIED),
    ]),
    Table("idle", 1, [
        idle("idle-memory", Load(Unit.MEMORY, 0, 1), "idle_memory", 10 * MIB),
        idle("idle-cpu", Load(Unit.CPU, 0, 1_000_000), "idle_cpu", 0.0005),
        Row("idle-qp-memory", QP_MEMORY, scale("qps"), target=16 * KIB, ways=ONE_HOST),
    ], anywhere=True),
    Table("crowd", 6, [
        Row("idle-qp-lat", LATENCY, scale("crowded_qp"), scale("lone_qp"), target=1.1),
    ]),
    Table("registration", 3, [
        registration("64k", "registration", 64 * KIB, 2000, 14_000),
        registration("crowded", "crowded_registration", 64 * KIB, 2000, 14_000),
        registration("large", "registration", MIB, 100),
    ], anywhere=True),
]  # fmt: skip

# What runs inside the Soft-RoCE guest.
EMULATED = Table("emulated", 3, [
    emulated("write-lat", Load(Unit.TIME, 8, 2000), WRITE_LAT),
    emulated("send-lat", Load(Unit.TIME, 8, 2000), SEND_LAT),
    emulated("write-bw", Load(Unit.BANDWIDTH, 64 * KIB, 500), WRITE_BW),
], anywhere=True)  # fmt: skip

PLOTS = [
    Plot("latency", "One-way latency of a SEND ping-pong", Unit.TIME, [
        *on_each_way(SEND_LAT),
        Series("UCX, shared memory", Ucx("tag_lat")),
        Series("TCP, loopback", sockets("tcp_ping_pong")),
    ]),
    Plot("bandwidth", "Bandwidth of a stream of SENDs", Unit.BANDWIDTH, [
        *on_each_way(SEND_BW),
        Series("UCX, shared memory", Ucx("tag_bw")),
        Series("TCP, loopback", sockets("tcp_stream")),
    ]),
]  # fmt: skip
