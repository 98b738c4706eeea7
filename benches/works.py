"""What is compared with what, and each goal as a ratio of our figure to the best of the others."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Optional

from contenders import (
    Load, allreduce, floor, libfabric, libfabric_asleep, mpich, open_mpi, open_mpi_allreduce, plug_in, scale, selvedge, ucx,
    ucx_stream, ucx_threads,
)
from hosts import across, pause

KIB, MIB = 1 << 10, 1 << 20
PEERS = ("libfabric", "UCX")


@dataclass(frozen=True)
class Row:
    name: str
    run: object
    against: tuple
    goal: Optional[float] = None


@dataclass(frozen=True)
class Work:
    """Rows whose runs take turns with those of the same others."""

    kind: str
    others: dict
    rows: list


def beside_peers(load, *rows):
    others = {"libfabric": partial(libfabric, load), "UCX": partial(ucx, load)}
    return Work(load.kind, others, [Row(name, run(load), *rest) for name, run, *rest in rows])


def ours(flags=""):
    return lambda load: partial(selvedge, load, flags)


def plugged(load):
    return partial(plug_in, load)


def working_set(name, load, flags, **settings):
    others = {"libfabric": partial(libfabric, load, **settings), "UCX": partial(ucx_stream, load, **settings)}
    row = lambda kind: Row(f"{name}, {kind}", partial(selvedge, load, f"{flags} --buffers {kind}"), PEERS, 1)
    return Work("bw", others, [row("pool"), row("heap")])


def waiting():
    load, brief = Load("lat", 8, 5_000), Load("lat", 8, 100_000)
    others = {
        "relay floor": partial(floor, "relay"),
        "epoll floor": partial(floor, "epoll"),
        "spinning": partial(selvedge, brief),
    }
    return Work("lat", others, [
        Row("shm latency, asleep on the fd", partial(selvedge, load, "--wait fd"), ("relay floor",), 1.1),
        Row("shm latency, in wait", partial(selvedge, brief, "--wait block"), ("spinning",), 1.5),
        Row("shm latency, in wait with no spin", partial(selvedge, load, "--wait block --spin 0"), ("epoll floor",), 1.15),
    ])


def tcp_waiting():
    load = Load("lat", 8, 5_000, "tcp")
    others = {
        "libfabric": partial(libfabric_asleep, load),
        "libfabric and a relay": lambda: libfabric_asleep(load) + floor("relay") - floor("epoll"),
    }
    return Work("lat", others, [
        Row("tcp latency, in wait with no spin", partial(selvedge, load, "--wait block --spin 0"), ("libfabric",), 1),
        Row("tcp latency, asleep on the fd", partial(selvedge, load, "--wait fd"), ("libfabric and a relay",), 1),
    ])


def local_through_auto(name: str, load: Load, beside_shm: float) -> Work:
    auto = replace(load, provider="auto")
    ours = partial(selvedge, auto, "--idle-peers 16")
    return Work(load.kind, {"shm": partial(selvedge, load), "UCX": partial(ucx, auto)}, [
        Row(f"auto {name}, local, 16 idle tcp peers", ours, ("shm",), beside_shm),
        Row(f"auto {name}, the same beside UCX", ours, ("UCX",), 1),
    ])


def between_hosts(name: str, load: Load, rates: tuple[str, ...], goal: float) -> Work:
    tcp = partial(across, replace(load, provider="tcp"), rates[0])
    return Work(load.kind, {"tcp": tcp}, [Row(f"auto {name}", partial(across, load, *rates), ("tcp",), goal)])


def one_sided(name: str, load: Load, flags: str = "") -> Work:
    return beside_peers(load, (f"RMA {name}", ours(flags), PEERS, 1))


def collective(name: str, *load: int) -> Work:
    return Work("lat", {"Open MPI": partial(open_mpi_allreduce, *load)}, [Row(f"allreduce, {name}", partial(allreduce, *load), ("Open MPI",), 1)])


def through_mpi(name: str, load: Load) -> Work:
    goal = lambda speed: round(1 / speed, 2) if load.kind == "lat" else speed
    return Work(load.kind, {"libfabric": partial(mpich, load, "shm"), "its own": partial(open_mpi, load, False)}, [
        Row(f"MPICH {name}", partial(mpich, load, "selvedge"), ("libfabric",), goal(1.15)),
        Row(f"Open MPI {name}", partial(open_mpi, load, True), ("its own",), goal(0.9)),
    ])


def first(*args):
    return lambda: scale(*args)[0]


SMALL_STREAM = Load("rate", 8, 1_000_000)
WORKS = [
    beside_peers(
        Load("lat", 8, 100_000),
        ("shm latency, 8 B", ours(), PEERS, 1),
        ("plug-in latency, 8 B", plugged, ("libfabric",), 0.8),
    ),
    beside_peers(Load("lat", 4 * KIB, 30_000), ("shm latency, 4 KiB", ours(), PEERS, 1)),
    beside_peers(Load("lat", 64 * KIB, 3_000), ("shm latency, 64 KiB", ours(), PEERS, 0.5)),
    beside_peers(
        SMALL_STREAM,
        ("shm rate, 8 B", ours(), PEERS, 1.2),
        ("shm rate, 8 B, batches of 16", ours("--batch 16"), PEERS, 2),
        ("plug-in rate, 8 B", plugged, ("libfabric",), 1.25),
    ),
    Work("rate", {"UCX": partial(ucx_stream, SMALL_STREAM)}, [
        Row("shm rate, 8 B, UCX in windows too", partial(selvedge, SMALL_STREAM), ("UCX",)),
    ]),
    beside_peers(
        Load("bw", MIB, 1280),
        ("shm bandwidth, pool", ours(), PEERS, 2.5),
        ("shm bandwidth, heap", ours("--buffers heap"), PEERS, 1.3),
        ("plug-in bandwidth", plugged, ("libfabric",), 1.25),
    ),
    working_set("shm bandwidth, source rewritten", Load("bw", MIB, 640), "--tx-buffers 2 --rewrite", BUFFERS="2", REWRITE="1"),
    working_set("shm bandwidth, out of cache", Load("bw", MIB, 640), "--tx-buffers 64 --rx-buffers 64", BUFFERS="64"),
    waiting(),
    Work("lat", {"no idle peer": first("idle", 0, 0)}, [
        Row("shm latency, 1,000 idle peers", first("idle", 1000, 1), ("no idle peer",), 1.25),
    ]),
    Work("rate", {"one thread": first("threads", "separate", 1), "UCX": ucx_threads}, [
        Row("shm rate, two threads, a worker each", first("threads", "separate", 2), ("one thread",), 1.8),
        Row("shm rate, two threads, one endpoint", first("threads", "shared", 2), ("one thread",), 0.9),
        Row("shm rate, two threads, the same beside UCX", first("threads", "shared", 2), ("UCX",), 1),
    ]),
    Work("rate", {"one thread": first("tokio", 1)}, [Row("shm calls under tokio, two threads, a worker each", first("tokio", 2), ("one thread",))]),
    collective("8 B, 2 ranks", 2, 8, 200_000),
    collective("1 MiB, 2 ranks", 2, MIB, 500),
    collective("8 B, 4 ranks", 4, 8, 10_000),
    collective("1 MiB, 4 ranks", 4, MIB, 200),
    through_mpi("latency, 8 B", Load("lat", 8, 200_000)),
    through_mpi("rate, 8 B", SMALL_STREAM),
    through_mpi("bandwidth", Load("bw", MIB, 1280)),
    one_sided("write latency, 8 B", Load("lat", 8, 200_000, op="write")),
    one_sided("read latency, 8 B", Load("lat", 8, 1_000_000, op="read")),
    one_sided("fetch-add latency, 8 B", Load("lat", 8, 1_000_000, op="atomic")),
    one_sided("write rate, 8 B", Load("rate", 8, 2_000_000, op="write")),
    one_sided("write bandwidth", Load("bw", MIB, 2560, op="write")),
    one_sided("read bandwidth", Load("bw", MIB, 2560, op="read"), "--rx-buffers 1"),
    Work("bw", {"memcpy": first("scatter", "memcpy")}, [
        Row("RMA read of 1,000 scattered blocks", first("scatter", "rma"), ("memcpy",), 0.9),
    ]),
    beside_peers(Load("lat", 8, 10_000, "tcp"), ("tcp latency, 8 B", ours(), PEERS, 1)),
    tcp_waiting(),
    beside_peers(
        Load("rate", 8, 32_000, "tcp"),
        ("tcp rate, 8 B", ours(), PEERS),
        ("tcp rate, 8 B, batches of 64", ours("--batch 64"), PEERS, 10),
    ),
    beside_peers(Load("bw", MIB, 640, "tcp"), ("tcp bandwidth", ours(), PEERS, 1)),
    local_through_auto("latency", Load("lat", 8, 100_000), 1.1),
    local_through_auto("rate", SMALL_STREAM, 0.9),
    between_hosts("latency, remote, one rail", Load("lat", 8, 10_000, "auto"), ("",), 1.05),
    between_hosts("latency, remote, two rails", Load("lat", 8, 10_000, "auto"), ("", ""), 1.05),
    between_hosts("bandwidth, two rails of 2 Gbit/s", Load("bw", MIB, 128, "auto"), ("2gbit", "2gbit"), 1.8),
    between_hosts("bandwidth, rails of 2 and 0.5 Gbit/s", Load("bw", MIB, 128, "auto"), ("2gbit", "500mbit"), 1.15),
    Work("pause", {"a second": lambda: 1}, [Row("auto pause, a rail goes down", partial(pause, "2gbit"), ("a second",), 1)]),
]
