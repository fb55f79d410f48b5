"""Keeps losses that are each within the noise from adding up over a chain of releases.

Each release carries its shortfall: the sum of what it and the releases before it have lost since
the best one. Each term is a comparison on one set of data, so drift in the data does not enter it.
"""

from collections.abc import Iterable, Iterator

from fedbus_core.metrics.names import RECALL
from fedbus_core.release import MOST_SCORES, Shortfall, Shortfalls
from fedbus_fl_server.aggregation.comparisons import Margin, Worse

# The best of many equal models is partly lucky, and the others must not be held to its score. So
# the first part of a gain, up to this share of the noise, does not raise the mark.
LUCK = 0.5
NONE = Shortfall(0.0, 0.0)


def exceeded(before: Shortfalls, margins: Iterable[Margin]) -> Worse | None:
    """A metric by which the candidate loses, and by more than noise with what was lost before."""
    for margin, total in _totals(before, margins):
        if margin.loss > 1e-12 and total.loss > total.allowed + 1e-12:
            return margin.figures
    return None


def added(before: Shortfalls, margins: Iterable[Margin]) -> Shortfalls:
    """The candidate's shortfalls. By a metric that was not compared, it keeps the release's."""
    totals = before | {margin.figures.metric: total for margin, total in _totals(before, margins)}
    names = [name for name, total in totals.items() if total.loss]
    names.sort(key=lambda name: totals[name].loss if RECALL in name else 2, reverse=True)
    return {name: totals[name] for name in names[:MOST_SCORES]}


def _totals(before: Shortfalls, margins: Iterable[Margin]) -> Iterator[tuple[Margin, Shortfall]]:
    """Of several margins by one metric, the first counts."""
    first: dict[str, Margin] = {}
    for margin in margins:
        first.setdefault(margin.figures.metric, margin)
    for metric, margin in first.items():
        old = before.get(metric, NONE)
        if margin.worse():  # a trade that the gate has accepted, such as accuracy for a rare class
            yield margin, NONE
            continue
        # A scoring on few examples may have let much through, so later ones allow as much.
        allowed = max(margin.allowed, old.allowed if old.loss > 0 else 0.0)
        least = 0.0 if RECALL in metric else -LUCK * margin.allowed
        yield margin, Shortfall(max(old.loss + margin.loss, least), allowed)
