"""Instructions per message, by callgrind. Set-up cancels out in the difference between a short run and a long one."""

import os
import re
from collections.abc import Mapping
from functools import cache

from contenders import OUT, PEER_ENV, run

# Each work of count.rs: what it is, the work of count_ucx.c beside it, and our goal as a share of that.
WORKS: dict[str, tuple[str, str, float]] = {
    "posted": ("posted, with its own buffer", "posted", 1.0),
    "masked": ("posted, with ignore bits", "masked", 1.0),
    "owned": ("posted, and the send owns a buffer", "posted", 1.25),
    "pooled": ("`Receive::pooled`", "posted", 1.2),
    "unexpected": ("posted after the message came", "unexpected", 1.4),
    "auto": ("posted, through `auto`", "posted", 1.1),
}
# The works of scale/matching.rs, by who waits and what tells them apart.
MATCHES: dict[tuple[str, str], str] = {
    ("posted", "tags"): "posted receives, each exact",
    ("posted", "masks"): "posted receives, under one mask",
    ("unexpected", "tags"): "unexpected messages, taken exactly",
    ("unexpected", "masks"): "unexpected messages, taken under a mask",
}
CROWD = 10_000
# The most that a match in the crowd may cost, over one alone.
FLAT = 2.0
SHORT, LONG = 10_000, 30_000


def total(*command: object, env: Mapping[str, str] = os.environ) -> int:
    log = run("valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null", *command, env=env).stderr
    return int(re.findall(r"Collected : (\d+)", log)[0])


def per_message(*command: object, long: int = LONG, env: Mapping[str, str] = os.environ) -> float:
    """`command` takes the number of messages as its last argument."""
    return (total(*command, long, env=env) - total(*command, SHORT, env=env)) / (long - SHORT)


def ours(work: str) -> float:
    return per_message(f"{OUT}/count", work)


@cache
def ucx(work: str) -> float:
    # Its set-up varies by a few hundred thousand instructions from run to run.
    return per_message(f"{OUT}/count_ucx", work, long=1_000_000, env=PEER_ENV | {"UCX_TLS": "sm"})


def per_match(side: str, key: str, depth: int) -> float:
    return per_message(f"{OUT}/scale", "match", side, key, depth)
