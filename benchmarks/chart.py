"""The docs' chart of a round's time in Fedbus and in Flower."""

from benchmarks.bench_fleet import ROOT

CHART = ROOT / "docs" / "images" / "rounds.svg"


def draw(title, results):
    """`results` has both sides' seconds for each cell. A cell's longer bar fills the width."""
    parts, height = [], 50 + 50 * len(results)
    for at, (cell, (ours, theirs)) in enumerate(results.items()):
        y, longest = 44 + 50 * at, max(ours, theirs)
        parts.append(f'<text x="116" y="{y + 22}" text-anchor="end">{cell}</text>')
        bars = ("Fedbus", ours, "#2563eb", 0), ("Flower", theirs, "#a8b0bd", 19)
        for name, seconds, colour, offset in bars:
            width, top = 400 * seconds / longest, y + offset
            label = f"{name} {seconds * 1000:,.{1 if longest < 0.2 else 0}f} ms"
            parts.append(
                f'<rect x="126" y="{top}" width="{width:.0f}" height="16" fill="{colour}"/>'
            )
            parts.append(f'<text x="{132 + width:.0f}" y="{top + 13}">{label}</text>')
    CHART.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 660 {height}" width="660" '
        'font-family="sans-serif" font-size="13" fill="#1f2937">\n'
        f'<rect width="660" height="{height}" fill="#fff"/>\n'
        f'<text x="126" y="26" font-weight="bold">{title}</text>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
