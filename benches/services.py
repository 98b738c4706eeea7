"""One echo service under tokio, on selvedge and on plain sockets, which take turns."""

from collections.abc import Iterator
from statistics import median

from contenders import OUT, output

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
