"""Fails if a message takes more instructions than recorded, or if matching is not flat. Start it with benches/gate."""

import argparse
import json
import sys
from pathlib import Path

import instructions
from instructions import CROWD, FLAT, MATCHES, WORKS

RECORDED = Path("benches/recorded.json")
SLACK = 1.05


def check(name: str, count: float, base: float, basis: str, most: float) -> bool:
    holds = count <= base * most
    verdict = "ok" if holds else f"FAILED: at most {most:g}"
    print(f"{name}: {count:,.0f} instructions, {count / base:.3f} times the {base:,.0f} {basis}: {verdict}", flush=True)
    return holds


def counts_hold() -> bool:
    recorded: dict[str, int] = json.loads(RECORDED.read_text())
    return all([check(work, instructions.ours(work), recorded[work], "recorded", SLACK) for work in WORKS])


def is_flat(side: str, key: str) -> bool:
    crowded, alone = (instructions.per_match(side, key, depth) for depth in (CROWD, 1))
    return check(f"{CROWD:,} {MATCHES[side, key]}", crowded, alone, "with one", FLAT)


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/gate", description=__doc__)
    parser.add_argument("--record", action="store_true", help=f"write the present counts to {RECORDED}, and check nothing")
    if parser.parse_args().record:
        text = json.dumps({work: round(instructions.ours(work)) for work in WORKS}, indent=2)
        RECORDED.write_text(text + "\n")
        print(text)
    elif not all([counts_hold(), *(is_flat(*match) for match in MATCHES)]):
        sys.exit(1)


if __name__ == "__main__":
    main()
