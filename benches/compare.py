"""Runs selvedge beside libfabric and UCX, and prints the performance page's tables. Start it with benches/run."""

import argparse
import re

import charts
import counts
import instructions
import services
from method import measure, medians
from table import UNITS, print_head, print_row
from works import WORKS


def report(kind, row, figures):
    is_time = kind in ("lat", "pause")
    modes = medians(figures, [row.name, *row.against])
    if not modes:
        print_row(row.name, "too unsteady: give more rounds", *[""] * 5)
    for place, (mode, found, runs) in enumerate(modes):
        ratio = found[row.name] / (min if is_time else max)(found[name] for name in row.against)
        goal = ""
        if row.goal:
            is_met = ratio <= row.goal if is_time else ratio >= row.goal
            goal = f"{'≤' if is_time else '≥'} {row.goal:g}{'' if is_met else ', **missed**'}"
        others = ", ".join(f"{name} {found[name]:.3g}" for name in row.against)
        print_row("" if place else row.name, mode, runs, f"{found[row.name]:.3g} {UNITS[kind]}", others, f"{ratio:.2f}", goal)


def compare(only, rounds):
    if any(re.search(only, row.name) for work in WORKS for row in work.rows):
        print_head("Work", "Cache line", "Runs", "selvedge", "Against", "Ratio", "Goal")
    for work in WORKS:
        if rows := [row for row in work.rows if re.search(only, row.name)]:
            others = {name: work.others[name] for row in rows for name in row.against}
            figures = measure({row.name: row.run for row in rows} | others, rounds)
            for row in rows:
                report(work.kind, row, figures)


def ceiling(ratio: float, goal: float) -> tuple[str, str]:
    return f"{ratio:.2f}", f"≤ {goal:g}{'' if ratio <= goal else ', **missed**'}"


def compare_instructions() -> None:
    print_head("The receive", "Instructions", "UCX", "Share", "Goal")
    for work, (name, nearest, goal) in instructions.WORKS.items():
        ours, theirs = instructions.ours(work), instructions.ucx(nearest)
        print_row(name, f"{ours:,.0f}", f"{theirs:,.0f}", *ceiling(ours / theirs, goal))
    print_head("What waits", "Instructions with one", f"With {instructions.CROWD:,}", "Ratio", "Goal")
    for match, name in instructions.MATCHES.items():
        alone, crowded = (instructions.per_match(*match, depth) for depth in (1, instructions.CROWD))
        print_row(name, f"{alone:,.0f}", f"{crowded:,.0f}", *ceiling(crowded / alone, instructions.FLAT))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--only", default="", metavar="REGEX", help="only the rows that match, or `tokio`, `encryption`, `instructions`, `counts`, `growth` or `charts`")
    args = parser.parse_args()
    compare(args.only, args.rounds)
    if re.search(args.only, "tokio"):
        print_head(*services.HEAD)
        # Each run takes over a second.
        for row in services.rows(max(args.rounds // 3, 1)):
            print_row(*row)
    if re.search(args.only, "encryption"):
        print_head(*services.ENCRYPTION_HEAD)
        print_row(*services.encryption(args.rounds))
    if re.search(args.only, "instructions"):
        compare_instructions()
    if re.search(args.only, "counts"):
        print_head("Count", "Figure")
        for row in counts.rows():
            print_row(*row)
    if re.search(args.only, "growth"):
        print_head("Work", "Load", "Instructions", "Time", "Time, caches as full", "Memory")
        for row in counts.growth():
            print_row(*row)
    if re.search(args.only, "charts"):
        charts.draw(args.rounds)


if __name__ == "__main__":
    main()
