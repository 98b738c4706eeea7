"""Prints Markdown tables."""

UNITS = {"lat": "µs", "rate": "M/s", "bw": "GB/s", "pause": "s"}


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*columns):
    print()
    print_row(*columns)
    print("|" + "---|" * len(columns))
