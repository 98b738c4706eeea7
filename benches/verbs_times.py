"""Times the verbs providers beside libfabric's, which take turns. benches/verbs runs it in the guest."""

from statistics import median
from subprocess import SubprocessError

from contenders import Load, probe, selvedge
from table import UNITS, print_head, print_row

ROUNDS = 5
PEERS = {"verbs": "verbs;ofi_rxm", "verbs-ud": "verbs;ofi_rxd"}
# Without the first, libfabric's queues are too long for Soft-RoCE.
SETTINGS = {"FI_UNIVERSE_SIZE": "16", "FI_VERBS_DEVICE_NAME": "rxe0"}
WORKS = [
    ("8 B ping-pong", "lat", 8, 1000),
    ("4 KiB ping-pong", "lat", 4 << 10, 500),
    ("8 B stream", "rate", 8, 5000),
    ("4 KiB stream", "bw", 4 << 10, 2000),
    ("1 MiB stream", "bw", 1 << 20, 20),
]


def figure_of_peer(peer: str, load: Load) -> float | None:
    try:
        return probe(peer, load.kind, load, **SETTINGS)
    except SubprocessError:
        return None


print_head("Provider", "Work", "selvedge", "libfabric", "Speed, as a ratio")
for provider, peer in PEERS.items():
    for name, kind, size, count in WORKS:
        load = Load(kind, size, count, provider)
        rounds = [(selvedge(load, "-d rxe0"), figure_of_peer(peer, load)) for _ in range(ROUNDS)]
        ours, finished = median(own for own, _ in rounds), [figure for _, figure in rounds if figure]
        if not finished:
            print_row(f"`{provider}`", name, f"{ours:.3g} {UNITS[kind]}", "fails", "")
            continue
        theirs = median(finished)
        ratio = theirs / ours if kind == "lat" else ours / theirs
        verdict = "" if ratio >= 1 else ", **slower**"
        print_row(f"`{provider}`", name, f"{ours:.3g} {UNITS[kind]}", f"{theirs:.3g}", f"{ratio:.2f}{verdict}")
