"""What is counted rather than timed. Set-up cancels out in the difference between two runs."""

import re

from contenders import OUT, Load, run, scale, selvedge_command


def instructions_per_match(side, key, depth):
    def total(count):
        command = [f"{OUT}/scale", "match", side, key, depth, count]
        log = run("valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null", *command).stderr
        return int(re.search(r"Collected : (\d+)", log)[1])

    return (total(40_000) - total(20_000)) / 20_000


def allocations(load):
    log = run("valgrind", "--trace-children=yes", *selvedge_command(load)).stderr
    return sum(int(count.replace(",", "")) for count in re.findall(r"heap usage: ([\d,]+) allocs", log))


def system_calls(load):
    """The calls of both processes, by name."""
    log = run("strace", "-fc", "-U", "calls,name", *selvedge_command(load)).stderr
    return {name: int(calls) for calls, name in re.findall(r"^ *(\d+) (\w+)$", log, re.M)}


def rows():
    for side in ("posted", "unexpected"):
        for key in ("tags", "sources"):
            few, many = (instructions_per_match(side, key, depth) for depth in (100, 100_000))
            yield f"Instructions per message, {side}, told apart by {key}", f"{many:.0f} among 100,000 and {few:.0f} among 100: {many / few:.2f} ×"
    for kind, name, messages in (("lat", "ping-pong", 2), ("rate", "a stream", 1)):
        more = allocations(Load(kind, 8, 300_000)) - allocations(Load(kind, 8, 100_000))
        yield f"Allocations in {200_000 * messages:,} more messages of {name}", more
        short, long = (system_calls(Load(kind, 8, count)) for count in (1_000_000, 3_000_000))
        more = {call: count - short.get(call, 0) for call, count in long.items() if call != "total"}
        calls = ", ".join(f"{count} `{call}`" for call, count in more.items() if count > 0)
        yield f"System calls in {2_000_000 * messages:,} more messages of {name}", calls or 0
    for messages, name in ((1, "one round trip"), (1100, "filling both rings")):
        yield f"Resident memory per idle peer of 1,000, after {name}", f"{scale('idle', 1000, messages)[1]:.0f} KiB"
