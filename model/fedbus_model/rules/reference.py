"""Writes docs/ops.md from the rule table."""

from collections import defaultdict

from fedbus_model.rules.table import GROUPS

_OPENING = """\
# Ops that train

An op needs a gradient rule only if it lies between a trained tensor and the loss. Any other op of
standard ONNX just runs: those that prepare the input, compute shapes, or belong to
[frozen](models.md#freezing) layers. `fedbus submit` names an op that lacks a rule, and its node.

`python -m fedbus_model.rules.reference > docs/ops.md` writes this page from the rule table.
"""


def reference_page() -> str:
    lines = [_OPENING, "| Kind | Ops | Notes |", "|---|---|---|"]
    for title, rules in GROUPS.items():
        by_note = defaultdict(list)
        for name, rule in sorted(rules.items()):
            by_note[rule.note].append(f"`{name}`")
        for row, (note, names) in enumerate(sorted(by_note.items(), key=lambda row: bool(row[0]))):
            lines.append(f"| {'' if row else title} | {', '.join(names)} | {note} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference_page(), end="")
