"""`make bench`: Fedbus and Flower in turn on the same no-op rounds. Draws the docs' chart."""

import math
import statistics

from benchmarks import fedbus_rounds, flower_fleet
from benchmarks.bench_fleet import ROOT, table

CELLS = {  # float32 parameters, devices, rounds
    "100 KB x 10": (25_000, 10, 200),
    "100 KB x 100": (25_000, 100, 40),
    "100 KB x 1,000": (25_000, 1000, 10),
    "1 MB x 100": (250_000, 100, 15),
    "10 MB x 10": (2_500_000, 10, 15),
    "100 MB x 4": (25_000_000, 4, 7),
}
CHART = ROOT / "docs" / "images" / "rounds.svg"


def draw(results):
    """Seconds a round, as a share of Flower's in each cell."""
    parts = []
    for at, (cell, (ours, theirs)) in enumerate(results.items()):
        y, longest = 44 + 50 * at, max(ours["seconds"], theirs["seconds"])
        parts.append(f'<text x="116" y="{y + 22}" text-anchor="end">{cell}</text>')
        bars = ("Fedbus", ours, "#2563eb", 0), ("Flower", theirs, "#a8b0bd", 19)
        for name, result, colour, offset in bars:
            width, top = 400 * result["seconds"] / longest, y + offset
            label = f"{name} {result['seconds'] * 1000:,.{1 if longest < 0.2 else 0}f} ms"
            parts.append(
                f'<rect x="126" y="{top}" width="{width:.0f}" height="16" fill="{colour}"/>'
            )
            parts.append(f'<text x="{132 + width:.0f}" y="{top + 13}">{label}</text>')
    CHART.parent.mkdir(exist_ok=True)
    CHART.write_text(
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 660 350" width="660" '
        'font-family="sans-serif" font-size="13" fill="#1f2937">\n'
        '<rect width="660" height="350" fill="#fff"/>\n'
        '<text x="126" y="26" font-weight="bold">Time for a round, by model and devices</text>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def side_by_side(params, devices, rounds):
    """A cell that takes only seconds is run five times, and gives each side's middle run."""
    sizes, repeats = (params, devices, rounds), 5 if rounds >= 100 else 1
    runs = [(fedbus_rounds.measure(*sizes), flower_fleet.measure(*sizes)) for _ in range(repeats)]
    sides = zip(*runs, strict=True)
    return tuple(sorted(side, key=lambda run: run["seconds"])[repeats // 2] for side in sides)


def main():
    results = {cell: side_by_side(*sizes) for cell, sizes in CELLS.items()}
    speed, cost = [], []
    for cell, (ours, theirs) in results.items():
        speed.append(
            {
                "Model x devices": cell,
                "Fedbus, s": f"{ours['seconds']:.4f}",
                "Flower, s": f"{theirs['seconds']:.4f}",
                "Faster": f"{theirs['seconds'] / ours['seconds']:.1f}x",
            }
        )

        def used(result, name):
            return f"{result['cpu'][name] * 1000:,.1f} ms, {result['mib'][name]:,} MiB"

        names = {"Server": "server0", "Coordinator": "coordinator", "Broker": "broker"}
        cost.append(
            {"Model x devices": cell}
            | {title: used(ours, name) for title, name in names.items()}
            | {"Flower's server": used(theirs, "server0")}
            | {"Agent, Flower's client": f"{ours['mib']['d0']:,}, {theirs['mib']['d0']:,} MiB"}
        )
    table(speed)
    logs = [math.log(theirs["seconds"] / ours["seconds"]) for ours, theirs in results.values()]
    print(f"Geometric mean: {math.exp(statistics.mean(logs)):.1f}x\n")
    print("CPU for a round, and peak memory:\n")
    table(cost)
    draw(results)


if __name__ == "__main__":
    main()
