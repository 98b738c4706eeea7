"""Turns the laps that benches/verbs left in a folder into a Markdown table."""

import re
import sys
from collections import Counter
from pathlib import Path

COLUMNS = {
    "Send doorbells": "saw_send_doorbell",
    "Send requests": "saw_send",
    "Signalled": "saw_signalled",
    "Receive doorbells": "saw_receive_doorbell",
    "Receive requests": "saw_receive",
    "Allocations": "allocation",
}
ALLOCATORS = {"malloc", "calloc", "realloc", "posix_memalign"}
DRIVER = re.compile(r"spy\.so|libibverbs|librdmacm|verbs_model")


def read(path):
    """One lap's calls by function, and its instructions outside the driver."""
    counts, place, lines = Counter(), {}, iter(path.read_text().splitlines())
    for line in lines:
        key, _, value = line.partition("=")
        place[key] = value
        if line.startswith("totals:"):
            counts["instructions"] += int(line.split()[1])
        elif key == "calls":
            calls, cost = int(value.split()[0]), sum(map(int, next(lines).split()[1:]))
            callee, home = re.split("['@]", place["cfn"])[0], place.pop("cob", place["ob"])
            is_ours = place["ob"].endswith("/load")
            counts["allocation" if is_ours and callee in ALLOCATORS else callee] += calls
            if is_ours and DRIVER.search(home):
                counts["instructions"] -= cost
    return counts


def per_message(folder):
    """Each work's counts: its long lap less its short one, which cancels what a lap costs."""
    laps = [line.split("\t") for line in (folder / "laps").read_text().splitlines()]
    for at in range(0, len(laps), 3):
        (provider, work, few), (_, _, many) = laps[at + 1 : at + 3]
        short, long = (read(folder / f"lap.{at + part}") for part in (2, 3))
        messages = int(many) - int(few)
        yield provider, work, Counter({key: (long[key] - short[key]) / messages for key in long})


print("| Provider | Work | Instructions |", " | ".join(COLUMNS), "|")
print("|---" * (3 + len(COLUMNS)) + "|")
for provider, work, counts in per_message(Path(sys.argv[1])):
    if work == "idle":
        empty_poll = counts["instructions"] / counts["saw_empty_poll"]
        continue
    instructions = counts["instructions"] - counts["saw_empty_poll"] * empty_poll
    cells = " | ".join(f"{counts[key]:.2f}".replace("-0.00", "0.00") for key in COLUMNS.values())
    print(f"| `{provider}` | {work} | {instructions:,.0f} | {cells} |")
print("\nPer message, sender and receiver together, on the model of a ConnectX card.")
print("Instructions leave out the driver, empty polls and the progress thread.")
