"""`make bench`: Fedbus and Flower in turn on the same no-op rounds, plain and with TLS.

Both sides get a cell's number of runs and rounds, and take turns. A run's figure is its median
round, and a side's figure is its middle run. The floor is the broker's own CPU for a round.
"""

import argparse
import re
import statistics
from typing import NamedTuple

from benchmarks import fedbus_rounds, flower_fleet
from benchmarks.bench_fleet import table
from benchmarks.chart import draw

KB, MB = 1000, 1000_000
FEWEST_ROUNDS = 6  # CPU is counted from the end of the second to the start of the last
TRANSPORTS = {"plain": "Plain", "tls": "With TLS"}


class Cell(NamedTuple):
    """A model's bytes and a number of devices, and how much each side runs of them."""

    size: int
    devices: int
    rounds: int = 20
    runs: int = 1

    @classmethod
    def parse(cls, text):
        found = re.fullmatch(r"([1-9]\d*)(KB|MB)X([1-9]\d*)", re.sub("[ ,]", "", text.upper()))
        if not found:
            raise argparse.ArgumentTypeError(f"write {text!r} as SIZExDEVICES, such as 5MBx20")
        given = cls(int(found[1]) * {"KB": KB, "MB": MB}[found[2]], int(found[3]))
        return next((cell for cell in CELLS if cell[:2] == given[:2]), given)

    def __str__(self):
        size = f"{self.size // KB:,} KB" if self.size % MB else f"{self.size // MB} MB"
        return f"{size} x {self.devices:,}"


CELLS = [
    Cell(100 * KB, 10, rounds=200, runs=3),
    Cell(100 * KB, 100, rounds=30),
    Cell(100 * KB, 1000, rounds=8),
    Cell(1 * MB, 100, rounds=15),
    Cell(10 * MB, 10, rounds=15),
    Cell(100 * MB, 4, rounds=6),
]


def measure(cell, sides, tls):
    """Each side's middle run."""
    sizes = cell.size // 4, cell.devices, cell.rounds  # a parameter is a float32
    runs = [[side.measure(*sizes, tls=tls) for side in sides] for _ in range(cell.runs)]
    if not all(run["cpu"] for pair in runs for run in pair):
        raise SystemExit(f"{cell} ended before its CPU could be read. Give more --rounds.")
    by_side = zip(*runs, strict=True)
    return [sorted(own, key=lambda run: run["seconds"])[cell.runs // 2] for own in by_side]


def speed(cell, ours, theirs=None):
    row = {"Model x devices": cell, "Fedbus, s": f"{ours['seconds']:.4f}"}
    if theirs:
        row["Flower, s"] = f"{theirs['seconds']:.4f}"
        row["Faster"] = f"{theirs['seconds'] / ours['seconds']:.1f}x"
    floor = ours["cpu"]["broker"]
    return row | {"Floor, s": f"{floor:.4f}", "Times the floor": f"{ours['seconds'] / floor:.1f}"}


def cost(cell, ours, theirs=None):
    def used(result, name):
        return f"{result['cpu'][name] * 1000:,.1f} ms, {result['mib'][name]:,} MiB"

    names = {"Server": "server0", "Coordinator": "coordinator", "Broker": "broker"}
    row = {"Model x devices": cell} | {title: used(ours, name) for title, name in names.items()}
    row["Agent"] = f"{ours['mib']['d0']:,} MiB"
    if theirs:
        row["Flower's server"] = used(theirs, "server0")
        row["Flower's client"] = f"{theirs['mib']['d0']:,} MiB"
    return row


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cells", nargs="*", type=Cell.parse, default=CELLS, help="such as 5MBx20; by default six")
    add("--only", choices=TRANSPORTS, help="by default both")
    add("--rounds", type=int, help="in a run of any cell")
    add("--runs", type=int, help="of any cell, on each side")
    add("--alone", action="store_true", help="leave Flower out")
    add("--chart", action="store_true", help="write the docs' chart, of the rounds with TLS")
    options = parser.parse_args()
    if options.chart and (options.alone or options.only == "plain"):
        parser.error("the chart is of both sides with TLS")
    for name, least in {"rounds": FEWEST_ROUNDS, "runs": 1}.items():
        if (given := getattr(options, name)) is not None:
            if given < least:
                parser.error(f"--{name} must be at least {least}")
            options.cells = [cell._replace(**{name: given}) for cell in options.cells]
    return options


def main():
    options = read_options()
    sides = [fedbus_rounds] if options.alone else [fedbus_rounds, flower_fleet]
    for transport in [options.only] if options.only else TRANSPORTS:
        print(f"{TRANSPORTS[transport]}:\n", flush=True)
        results = {cell: measure(cell, sides, transport == "tls") for cell in options.cells}
        seconds = {cell: [run["seconds"] for run in runs] for cell, runs in results.items()}
        table([speed(cell, *runs) for cell, runs in results.items()])
        if not options.alone:
            ratios = [theirs / ours for ours, theirs in seconds.values()]
            mean = statistics.geometric_mean(ratios)
            print(f"Geometric mean: {mean:.1f}x. Worst cell: {min(ratios):.1f}x.\n")
        print("CPU for a round, and peak memory:\n")
        table([cost(cell, *runs) for cell, runs in results.items()])
    if options.chart:
        draw("Time for a round with TLS, by model and devices", seconds)


if __name__ == "__main__":
    main()
