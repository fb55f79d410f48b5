"""Decides whether a job's final model, the candidate, may replace what the devices hold.

The evidence is, in this order: each device's comparison with its own release, on the same held-out
examples; the server's `--test` file; and, for a release that too few devices have compared, the
scores that it was released with. A model that has no release yet is compared with the weights that
its job began with, and replaces nothing.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fedbus_core.brief import Brief, UnreadableJob
from fedbus_core.metrics import names
from fedbus_core.metrics.comparison import compare
from fedbus_core.metrics.scored import Scored
from fedbus_core.onnx.plan import THRESHOLD
from fedbus_core.release import Basis, Candidate, Release
from fedbus_fl_server.aggregation.comparisons import Comparisons, Worse
from fedbus_fl_server.kinds.kind import RoundInput, RoundResult

HELD = "the release that the devices hold"


class HeldBack(NamedTuple):
    """The candidate is not released, for this reason."""

    reason: str


class Evidence(NamedTuple):
    """What the final scoring has found of the candidate."""

    comparisons: Comparisons
    scorers: int  # devices that scored it
    tested: Scored | None  # on the server's test file


class Gate:
    """The decision on one candidate."""

    def __init__(
        self, candidate: Candidate, input: RoundInput, result: RoundResult, evidence: Evidence
    ) -> None:
        self._candidate, self._input, self._result = candidate, input, result
        self._evidence, self._settings = evidence, input.brief.job
        # One device's word is enough only where the job has no other.
        previous = result.job.previous_round
        self._witnesses = 2 if previous and previous.connected > 1 else 1

    def decide(self) -> Basis | HeldBack:
        candidate, evidence = self._candidate, self._evidence
        if self._input.brief.needs_threshold and THRESHOLD not in candidate.scores:
            return HeldBack("no device scored it, so it has no anomaly threshold")
        if self._settings.release.when == "always":
            return "asked"
        if self._result.stats.refused.get("diverged", 0) > evidence.scorers:
            return HeldBack("its scores on the devices are not finite")
        if worse := evidence.comparisons.worse(self._settings):
            return _held_back(worse, HELD)
        replaced = [old for old in self._result.base.releases if candidate.overlaps(old)]
        for release in replaced:
            if held_back := self._against(release):
                return held_back
        if replaced or evidence.comparisons.devices >= self._witnesses:
            return "no_worse"
        return self._against_initial() or "first"

    def _against(self, release: Release) -> HeldBack | None:
        candidate, comparisons = self._candidate, self._evidence.comparisons
        if not candidate.same_target(release):
            return HeldBack(
                f"the devices' {release.model!r} predicts something else, so the two cannot be "
                "compared. To keep both, give this one another [model] name"
            )
        if candidate.weights == release.weights and candidate.brief == release.brief:
            return None
        found = list(self._on_test_file(release))
        compared = comparisons.holders(release.weights.digest) >= self._witnesses
        if not (compared and 2 * comparisons.devices >= self._evidence.scorers):
            found += self._by_scores(release.scores, release.examples)
        if not (compared or found):
            return HeldBack(f"it has no score in common with {HELD}, so nothing shows it no worse")
        worse = next(filter(None, found), None)
        return _held_back(worse, HELD) if worse else None

    def _against_initial(self) -> HeldBack | None:
        """Untrained weights can have a high accuracy by chance, so the loss must be worse too."""
        initial = self._result.job.initial_scores
        losses = {name: value for name, value in initial.items() if name.endswith("loss")}
        found = [*self._by_scores(initial, 0), *self._by_scores(losses, 0)]
        if found and found[0] and all(found):
            return _held_back(found[0], "the model that the job began with")
        return None

    def _on_test_file(self, release: Release) -> Iterator[Worse | None]:
        """Yields a finding if the two can be compared there. So does `_by_scores`."""
        evaluate, tested, blobs = (
            self._input.host.evaluate,
            self._evidence.tested,
            self._input.blobs,
        )
        if not (evaluate and tested and {release.brief.digest, release.weights.digest} <= {*blobs}):
            return
        try:
            brief = Brief.decode(blobs[release.brief.digest])
        except UnreadableJob:
            return
        before = evaluate(brief, blobs[release.weights.digest])
        yield from self._judge(before, brief, tested, names.TEST)

    def _by_scores(self, recorded: Mapping[str, float], examples: int) -> Iterator[Worse | None]:
        candidate = self._candidate
        count = min(filter(None, (examples, candidate.examples)), default=None)
        for prefix in ("", names.TEST):
            if prefix or self._evidence.scorers >= self._witnesses:
                known = None if prefix else count
                before, after = (_scored(s, prefix, known) for s in (recorded, candidate.scores))
                yield from self._judge(before, self._input.brief, after, prefix)

    def _judge(
        self, before: Scored, brief: Brief, after: Scored, prefix: str
    ) -> Iterator[Worse | None]:
        if one := compare(self._candidate.weights.digest, before, brief.job, after, self._settings):
            alone = Comparisons()
            alone.add("", one)
            worse = alone.worse(self._settings)
            yield worse and worse._replace(metric=prefix + worse.metric)


def _scored(metrics: Mapping[str, float], prefix: str, examples: int | None) -> Scored:
    own = {n: v for n, v in metrics.items() if n.startswith(names.TEST) == bool(prefix)}
    return Scored(
        {name.removeprefix(prefix): (value, 1.0) for name, value in own.items()}, examples
    )


def _held_back(worse: Worse, other: str) -> HeldBack:
    rate = "accuracy" in worse.metric or names.RECALL in worse.metric
    before, after = (
        f"{value:.1%}" if rate and 0 <= value <= 1 else f"{value:.4g}"
        for value in (worse.before, worse.after)
    )
    where = f"on the devices other than {worse.without}, " if worse.without else ""
    return HeldBack(f"{where}its {worse.metric} is {after}, against {before} for {other}")
