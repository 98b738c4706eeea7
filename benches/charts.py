"""Latency and bandwidth on shm against size, with both peers and the floor."""

from functools import partial

import matplotlib

matplotlib.use("svg")
from matplotlib import pyplot, ticker

from contenders import Load, copy_floor, libfabric, selvedge, ucx
from method import MODES, measure, medians

SIZES = [8, 64, 512, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20]
LINES = {
    "selvedge, pool buffers": (selvedge, dict(color="#0072b2", marker="o")),
    "selvedge, heap buffers": (partial(selvedge, flags="--buffers heap"), dict(color="#56b4e9", marker="o")),
    "libfabric 2.6": (libfabric, dict(color="#d55e00", marker="s")),
    "UCX 1.22": (ucx, dict(color="#009e73", marker="^")),
    "floor: one local copy": (copy_floor, dict(color="grey", linestyle="--")),
}
CHARTS = {"latency": ("lat", "half a round trip, µs"), "bandwidth": ("bw", "GB/s")}


def sweep(kind, rounds):
    """Each line's points by mode."""
    points = {mode: {name: {} for name in LINES} for mode, _ in MODES}
    for size in SIZES:
        count = min(20_000, (64 << 20) // size + 50) if kind == "lat" else min(256_000, (512 << 20) // size)
        figures = measure({name: partial(run, Load(kind, size, count)) for name, (run, _) in LINES.items()}, rounds)
        for name in LINES:
            for mode, found, _ in medians(figures, [name]):
                points[mode][name][size] = found[name]
    return points


def size_label(size, _):
    return next(f"{size / unit:g} {name}" for unit, name in ((1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B")) if size >= unit)


def draw(rounds):
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "selvedge", "font.size": 9})
    for title, (kind, unit) in CHARTS.items():
        points = {mode: lines for mode, lines in sweep(kind, rounds).items() if all(len(line) > 1 for line in lines.values())}
        figure, panels = pyplot.subplots(1, len(points), figsize=(5 * len(points), 3.6), sharey=True, squeeze=False)
        for panel, (mode, lines) in zip(panels[0], points.items()):
            for name, line in lines.items():
                panel.plot(list(line), list(line.values()), label=name, markersize=4, **LINES[name][1])
            panel.set(title=f"shm {title}; a cache line crosses in {mode}", yscale="log")
            panel.set_xscale("log", base=2)
            panel.set_xticks(SIZES[:4] + SIZES[5::2])
            panel.xaxis.set_major_formatter(size_label)
            panel.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
            panel.grid(alpha=0.3)
        panels[0][0].set_ylabel(unit)
        panels[0][0].legend(frameon=False)
        figure.savefig(f"docs/{title}.svg", bbox_inches="tight", metadata={"Date": None, "Creator": None})
