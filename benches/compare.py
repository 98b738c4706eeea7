"""Runs selvedge beside libfabric and UCX, and prints medians and ratios. Start it with benches/run."""

import argparse
import json
import os
import subprocess
import time
from collections import defaultdict
from dataclasses import dataclass
from statistics import median

OUT = "target/benches"
PEER_ENV = {**os.environ, "LD_LIBRARY_PATH": f"{OUT}/peers/lib", "FI_TCP_IFACE": "lo"}
UCX_TRANSPORTS = {"shm": "sm,self", "tcp": "tcp"}
UNITS = {"lat": "µs", "rate": "M/s", "bw": "GB/s"}
# A bare cache line crosses at distinct speeds, depending on where the host has put the two cores.
MODES = [("under 45 ns", 0.045), ("45 to 110 ns", 0.110), ("over 110 ns", float("inf"))]


@dataclass(frozen=True)
class Work:
    name: str
    kind: str
    size: int
    count: int
    flags: tuple = ()
    provider: str = "shm"


WORKS = [
    Work("latency, 8 B", "lat", 8, 100_000),
    Work("latency, 4 KiB", "lat", 4096, 50_000),
    Work("latency, 64 KiB", "lat", 64 << 10, 5_000),
    Work("rate, 8 B", "rate", 8, 1_000_000),
    Work("rate, 8 B, batches of 16", "rate", 8, 1_000_000, ("--batch", "16")),
    Work("bandwidth, 1 MiB", "bw", 1 << 20, 1280),
    Work("bandwidth, 1 MiB, heap", "bw", 1 << 20, 1280, ("--buffers", "heap")),
    Work("tcp latency, 8 B", "lat", 8, 20_000, provider="tcp"),
    Work("tcp rate, 8 B", "rate", 8, 64_000, provider="tcp"),
    Work("tcp rate, 8 B, batches of 64", "rate", 8, 64_000, ("--batch", "64"), "tcp"),
    Work("tcp bandwidth, 1 MiB", "bw", 1 << 20, 1280, provider="tcp"),
]


def output(*command, env=None):
    words = [str(word) for word in command]
    return subprocess.run(words, env=env, check=True, capture_output=True, text=True, timeout=120).stdout


def selvedge(program, work):
    tool = "pingpong" if work.kind == "lat" else "bw"
    common = f"-p {work.provider} --local --pin 0,1 --wait spin -m tagged --json".split()
    row = json.loads(output(program, tool, *common, "-S", work.size, "-I", work.count, *work.flags))
    return {"lat": row["usec_per_xfer"], "rate": row["msgs_per_sec"] / 1e6, "bw": row["mb_per_sec"] / 1e3}[work.kind]


def libfabric(work):
    figure = float(output(f"{OUT}/probe", work.provider, work.kind, work.size, work.count, env=PEER_ENV).split()[-2])
    return figure / 1e3 if work.kind == "bw" else figure


def ucx(work):
    program, test = f"{OUT}/peers/bin/ucx_perftest", "tag_lat" if work.kind == "lat" else "tag_bw"
    env = {**PEER_ENV, "UCX_TLS": UCX_TRANSPORTS[work.provider]}
    with subprocess.Popen([program, "-c", "0"], env=env, stdout=subprocess.DEVNULL) as server:
        try:
            while not output("ss", "-Hltn") and server.poll() is None:
                time.sleep(0.005)
            flags = ["-c", 1, "-t", test, "-s", work.size, "-n", work.count, "-w", work.count // 10, "-f", "-v"]
            row = output(program, "127.0.0.1", *flags, env=env).splitlines()[-1].split(",")
        finally:
            server.kill()
    # Its "MB/s" is MiB/s.
    return {"lat": float(row[3]), "rate": float(row[7]) / 1e6, "bw": float(row[5]) * 2**20 / 1e9}[work.kind]


def mode():
    line = float(output(f"{OUT}/floors", "line").split()[1])
    return next(name for name, bound in MODES if line < bound)


def measure(work, contenders, rounds):
    """Figures by mode and contender. A run counts only if the mode was the same before and after."""
    figures = defaultdict(lambda: defaultdict(list))
    before = mode()
    for _ in range(rounds):
        for name, run in contenders.items():
            figure, after = run(work), mode()
            if before == after:
                figures[after][name].append(figure)
            before = after
    return figures


def report(work, contenders, figures):
    commonest_first = sorted(figures.items(), key=lambda item: -sum(map(len, item[1].values())))
    for name, runs in commonest_first:
        cells = [f"{median(runs[who]):.3g} {UNITS[work.kind]} ({len(runs[who])})" if runs[who] else "" for who in contenders]
        ours = runs[next(iter(contenders))]
        for peer in ("libfabric", "UCX"):
            ratio = median(ours) / median(runs[peer]) if ours and runs[peer] else None
            cells.append("" if ratio is None else f"{1 / ratio if work.kind == 'lat' else ratio:.2f} ×")
        print("|", " | ".join([work.name, name, *cells]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--only", default="", help="only work whose name holds this text")
    parser.add_argument("--also", nargs="*", default=[], metavar="PROGRAM", help="other builds of selvedge")
    args = parser.parse_args()
    builds = {"selvedge": "target/release/selvedge", **{path: path for path in args.also}}
    contenders = {name: lambda work, path=path: selvedge(path, work) for name, path in builds.items()}
    contenders |= {"libfabric": libfabric, "UCX": ucx}
    columns = ["Work", "Cache line", *contenders, "Speed over libfabric", "Speed over UCX"]
    print("|", " | ".join(columns), "|\n|" + "---|" * len(columns))
    for work in WORKS:
        if args.only in work.name:
            report(work, contenders, measure(work, contenders, args.rounds))


if __name__ == "__main__":
    main()
