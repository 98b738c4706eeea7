"""Runs the command between two hosts, which are network namespaces with two cables between them."""

import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from contenders import SELVEDGE, Load, figure_of, output, run

HOSTS = ("east", "west")
CABLES = {"first": "192.0.2", "second": "203.0.113"}
# The control connection takes the first cable.
SERVER = "192.0.2.1"


@cache
def build() -> None:
    for host in HOSTS:
        run("ip", "netns", "add", host)
        run("ip", "-n", host, "link", "set", "lo", "up")
    for cable, subnet in CABLES.items():
        run("ip", "link", "add", cable, "netns", HOSTS[0], "type", "veth", "peer", "name", cable, "netns", HOSTS[1])
        for number, host in enumerate(HOSTS, 1):
            run("ip", "-n", host, "address", "add", f"{subnet}.{number}/24", "dev", cable)


def wire(rates: tuple[str, ...]) -> None:
    """Plugs in a cable for each rate. An empty rate is no limit."""
    build()
    for index, cable in enumerate(CABLES):
        rate = rates[index] if index < len(rates) else ""
        shaping = ["tbf", "rate", rate, "burst", "128k", "latency", "20ms"] if rate else ["noqueue"]
        for host in HOSTS:
            run("ip", "-n", host, "link", "set", cable, "up" if index < len(rates) else "down")
            run("tc", "-n", host, "qdisc", "replace", "dev", cable, "root", *shaping)


@contextmanager
def client(words: list[str]) -> Iterator[Iterator[str]]:
    """Starts both sides, and gives the client's lines."""
    there = [["ip", "netns", "exec", host] for host in HOSTS]
    with subprocess.Popen([*there[0], SELVEDGE, *words], stdout=subprocess.DEVNULL) as server:
        while not output(*there[0], "ss", "-Hltn") and server.poll() is None:
            time.sleep(0.005)
        with subprocess.Popen([*there[1], SELVEDGE, *words, SERVER], stdout=subprocess.PIPE, text=True) as caller:
            assert caller.stdout
            yield caller.stdout
    if server.returncode or caller.returncode:
        raise RuntimeError(f"selvedge {' '.join(words)} failed")


def across(load: Load, *rates: str) -> float:
    wire(rates)
    tool, wait = ("pingpong", "spin") if load.kind == "lat" else ("bw", "block")
    words = f"{tool} -p {load.provider} --pin 0,1 -m tagged --json -S {load.size} -I {load.count} --wait {wait}"
    with client(words.split()) as lines:
        return figure_of(load, json.loads(next(lines)))


def pause(rate: str) -> float:
    """The most seconds between two reports of a stream, each for a few messages, when the second cable goes down."""
    wire((rate, rate))
    times = []
    with client(["bw", "--json", "-S", ",".join(["1m"] * 30), "-I", "4"]) as lines:
        for _ in lines:
            times.append(time.monotonic())
            if len(times) == 10:
                run("ip", "-n", HOSTS[0], "link", "set", "second", "down")
    return max(later - earlier for earlier, later in zip(times, times[1:]))
