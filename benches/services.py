"""One echo service under tokio, on selvedge and on plain sockets; and tcp with and without a key. They take turns."""

import json
import os
from collections.abc import Iterator
from statistics import median

from contenders import OUT, Load, figure_of, output, selvedge_command

SOCKETS = {"shm": "plain-unix", "tcp": "plain-tcp"}
# Requests in flight, their size, and the goal on each provider.
LOADS = [
    (1, 64, {"shm": 1.2, "tcp": 0.9}),
    (64, 64, {"shm": 1.2, "tcp": 0.9}),
    (1, 64 << 10, {"shm": 1.5, "tcp": 0.9}),
    (64, 64 << 10, {"shm": 2.94, "tcp": 1.33}),
]
HEAD = ("Provider", "Requests in flight, size", "Plain sockets", "Futures", "`rpc`", "Goal")


def rows(rounds: int) -> Iterator[list[str]]:
    for provider, sockets in SOCKETS.items():
        for in_flight, size, goals in LOADS:
            kinds, goal = (sockets, provider, f"layer-{provider}"), goals[provider]
            times = [[float(output(f"{OUT}/rpc", kind, in_flight, size)) for kind in kinds] for _ in range(rounds)]
            ratios = [median(run[0] / run[place] for run in times) for place in (1, 2)]
            load = f"{in_flight}, {size} B" if size < 1024 else f"{in_flight}, {size >> 10} KiB"
            plain = f"{median(run[0] for run in times):.3g} µs"
            verdict = f"≥ {goal:g}{'' if min(ratios) >= goal else ', **missed**'}"
            yield [f"`{provider}`", load, plain, *(f"{ratio:.2f}" for ratio in ratios), verdict]


ENCRYPTION_HEAD = ("1 MiB on tcp, with a key", "With none", "The cipher alone", "Ratio to the slower", "Goal")


def encryption(rounds: int) -> list[str]:
    load = Load("bw", 1 << 20, 1000, "tcp")

    def stream(key: str) -> float:
        return figure_of(load, json.loads(output(*selvedge_command(load), env=os.environ | {"SELVEDGE_TCP_KEY": key})))

    runs = [(stream("a key for the benchmark"), stream(""), float(output(f"{OUT}/cipher"))) for _ in range(rounds)]
    ratio = median(keyed / min(others) for keyed, *others in runs)
    return [*(f"{median(column):.3g} GB/s" for column in zip(*runs)), f"{ratio:.2f}", f"≥ 0.8{'' if ratio >= 0.8 else ', **missed**'}"]
