"""Lets contenders take turns, and sorts their figures by how fast a cache line crossed at the time."""

from collections import defaultdict
from statistics import median

from contenders import floor

# A bare cache line crosses at distinct speeds, depending on where the host has put the two cores.
MODES = [("under 45 ns", 0.045), ("45 to 130 ns", 0.130), ("over 130 ns", float("inf"))]
LEAST_RUNS = 3


def mode():
    line = floor("line")
    return next(name for name, bound in MODES if line < bound)


def measure(contenders, rounds):
    """Each contender's figures by mode. A run counts only if the mode was the same before and after."""
    figures = defaultdict(lambda: defaultdict(list))
    before = mode()
    for _ in range(rounds):
        for name, run in contenders.items():
            figure, after = run(), mode()
            if before == after:
                figures[after][name].append(figure)
            before = after
    return figures


def medians(figures, names):
    """The modes in which all of `names` ran often enough, commonest first, with medians and runs."""
    runs = {mode: sum(len(found[name]) for name in names) for mode, found in figures.items()}
    modes = [mode for mode in runs if all(len(figures[mode][name]) >= LEAST_RUNS for name in names)]
    modes.sort(key=runs.get, reverse=True)
    return [(mode, {name: median(figures[mode][name]) for name in names}, runs[mode]) for mode in modes]
