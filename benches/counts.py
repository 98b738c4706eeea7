"""What is counted rather than timed. Set-up is left out, or cancels out in the difference between two runs."""

import re
from statistics import median

from contenders import OUT, Load, run, scale, selvedge_command
from instructions import per_match, total

GROWTH = [
    ("Receives, matched out of order", "receives", 10_000),
    ("Unmatched messages, received out of order", "unexpected", 10_000),
    ("Receives, cancelled out of order", "cancelled-receives", 10_000),
    ("Queued sends, cancelled out of order", "cancelled-sends", 10_000),
    ("Regions", "regions", 10_000),
    ("Endpoints of one domain, each with a peer and a region", "endpoints", 200),
    ("Unknown peers with 20 messages each, inserted one by one", "strangers", 200),
    ("Peers with 40 operations each, leaving one by one", "deaths", 200),
    ("Without selvedge: buffers in a `HashMap`, removed out of order", "control", 10_000),
]


def growth():
    """By what factor instructions, processor time and memory rise at ten times the load."""

    for name, work, count in GROWTH:
        loads = (count, 10 * count)
        # Idle links are parked by the clock, so even instructions vary.
        small, large = (median(total(f"{OUT}/scale", "growth", work, load, 1) for _ in range(5)) for load in loads)
        # The loads take turns, so that both meet the machine in the same state.
        shapes = ((count, 1), (10 * count, 1), (count, 10))
        turns = [[scale("growth", work, *shape) for shape in shapes] for _ in range(15)]
        time, memory = (median(large[cost] / small[cost] for small, large, _ in turns) for cost in (0, 1))
        crowded = median(large[0] / (ten[0] / 10) for _, large, ten in turns)
        yield name, f"{count:,}", *(f"{factor:.1f} ×" for factor in (large / small, time, crowded, memory))


def allocations(load):
    log = run("valgrind", "--trace-children=yes", *selvedge_command(load)).stderr
    return sum(int(count.replace(",", "")) for count in re.findall(r"heap usage: ([\d,]+) allocs", log))


def system_calls(load):
    """How many calls the two processes make in the middle half of their run, clear of its set-up and end."""
    log = run("strace", "-f", "-ttt", *selvedge_command(load)).stderr
    times = [float(time) for time in re.findall(r"(\d+\.\d{6}) \w+\(", log)]
    quarter = (times[-1] - times[0]) / 4
    return sum(times[0] + quarter < time < times[-1] - quarter for time in times)


def rows():
    for side in ("posted", "unexpected"):
        for key in ("tags", "sources"):
            few, many = (per_match(side, key, depth) for depth in (100, 100_000))
            yield f"Instructions per message, {side}, told apart by {key}", f"{many:.0f} among 100,000 and {few:.0f} among 100: {many / few:.2f} ×"
    for kind, name, messages in (("lat", "ping-pong", 2), ("rate", "a stream", 1)):
        more = allocations(Load(kind, 8, 300_000)) - allocations(Load(kind, 8, 100_000))
        yield f"Allocations in {200_000 * messages:,} more messages of {name}", more
        calls = system_calls(Load(kind, 8, 40_000_000 // messages))
        yield f"System calls in the middle half of 40,000,000 messages of {name}", calls
    for messages, name in ((1, "one round trip"), (1100, "filling both rings")):
        yield f"Resident memory per idle peer of 1,000, after {name}", f"{scale('idle', 1000, messages)[1]:.0f} KiB"
