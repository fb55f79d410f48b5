"""Decides whether a job's final model, the candidate, may replace what the devices hold.

The evidence is, in this order: each device's comparison with its own release, on the same held-out
data; the server's `--test` file; and, for a release that too few devices have compared, the scores
that it was released with. A model that has no release yet is compared with the weights that its job
began with, and replaces nothing. What a release has already lost counts too: see `shortfalls`.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from fedbus_core.brief import Brief, UnreadableJob
from fedbus_core.metrics import names
from fedbus_core.metrics.comparison import Side, compare
from fedbus_core.metrics.scored import Scored
from fedbus_core.onnx.plan import THRESHOLD
from fedbus_core.release import Candidate, Grounds, Release, Shortfalls
from fedbus_core.settings.job import Job
from fedbus_fl_server.aggregation.comparisons import Comparisons, Margin, Worse
from fedbus_fl_server.kinds import shortfalls
from fedbus_fl_server.kinds.kind import RoundInput, RoundResult

KNOWN_RECALL = 0.5  # from which a release has learned a class
THEIR_RELEASE = "the release that the devices hold"


class HeldBack(NamedTuple):
    """The candidate is not released, for this reason."""

    reason: str


class Evidence(NamedTuple):
    """What the final scoring has found of the candidate."""

    comparisons: Comparisons
    scorers: int  # devices that scored it
    tested: Scored | None  # on the server's test file
    classes: Collection[str]  # of which either had examples
    dominated: bool  # the devices' masked scores are nearly all one device's


class Finding(NamedTuple):
    """The outcome of one comparison that could be made."""

    worse: Worse | None
    margins: list[Margin]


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

    def decide(self) -> Grounds | HeldBack:
        candidate, evidence = self._candidate, self._evidence
        if self._input.brief.needs_threshold and THRESHOLD not in candidate.scores:
            return HeldBack("no device scored it, so it has no anomaly threshold")
        if self._settings.release.when == "always":
            return Grounds()
        if self._result.stats.refused.get("diverged", 0) > evidence.scorers:
            return HeldBack("its scores on the devices are not finite")
        if worse := evidence.comparisons.worse(self._settings):
            return _held_back(worse, THEIR_RELEASE)
        if evidence.comparisons.unreadable:
            return HeldBack(
                f"its masked comparisons with {THEIR_RELEASE} do not add up. Its scores are not "
                "finite, or a device is faulty"
            )
        replaced, spared = self._sort_releases()
        carried: Shortfalls = {}
        # The candidate takes over the shortfalls of the release that most devices hold.
        for release in sorted(replaced, key=self._holders):
            if isinstance(found := self._against(release), HeldBack):
                return found
            carried = found
        if replaced or evidence.comparisons.devices >= self._witnesses:
            asked = max((release.asked_at for release in replaced), default=0)
            return Grounds(basis="no_worse", spares=spared, inherits=asked, shortfalls=carried)
        return self._against_initial() or Grounds(basis="first")

    def _sort_releases(self) -> tuple[list[Release], tuple[int, ...]]:
        """Those that the candidate would replace, and the stamps of those that it must leave.

        A device can have the candidate's tags and another release's too. If none that holds that
        release has compared the two, such a device keeps it.
        """
        candidate, replaced, spared = self._candidate, [], []
        for release in self._result.base.releases:
            if candidate.overlaps(release):
                replaced.append(release)
                if release.covers(candidate):  # so none of these devices has an older one
                    break
            elif release.model == candidate.model and not self._holders(release):
                spared.append(release.edition.stamp)
        return replaced, tuple(spared)

    def _holders(self, release: Release) -> int:
        return self._evidence.comparisons.holders(release.weights.digest)

    def _against(self, release: Release) -> HeldBack | Shortfalls:
        """If the candidate may replace this release, the shortfalls that it then has."""
        candidate, evidence, brief = self._candidate, self._evidence, self._brief_of(release)
        if candidate.target != (brief.target if brief else release.target or candidate.target):
            return HeldBack(
                f"the devices' {release.model!r} has another target or other classes, so the two "
                "cannot be compared. To keep both, give this one another [model] name"
            )
        if candidate.weights == release.weights and candidate.brief == release.brief:
            return release.shortfalls
        findings = list(self._on_test_file(release, brief)) if brief else []
        # A release to a few of these devices may have only one to speak for it.
        needed = self._witnesses if release.covers(candidate) else 1
        compared = self._holders(release) >= needed
        if not (compared and 2 * evidence.comparisons.devices >= evidence.scorers):
            by_scores = self._by_scores(release.scores, release.examples)
            # One device's word can hold a candidate back, but not release it.
            findings += [found for found in by_scores if found.worse or not evidence.dominated]
        if not (compared or findings):
            return HeldBack(self._no_evidence(release))
        if worse := next((finding.worse for finding in findings if finding.worse), None):
            return _held_back(worse, THEIR_RELEASE)
        own = evidence.comparisons.margins(release.weights.digest, self._settings)
        margins = [*(own if compared else ()), *(m for found in findings for m in found.margins)]
        if worse := shortfalls.exceeded(release.shortfalls, margins):
            return _held_back(worse, f"{THEIR_RELEASE}, which had itself lost to an earlier one")
        return self._unscored_class(release) or shortfalls.added(release.shortfalls, margins)

    def _unscored_class(self, release: Release) -> HeldBack | None:
        """The devices that have a class may be away, and the candidate may never have seen it."""
        scored = self._evidence.classes
        if not scored or release.tags != self._candidate.tags:
            return None
        for name, recall in release.scores.items():
            label = name.removeprefix(names.RECALL)
            if label != name and label not in scored and recall >= KNOWN_RECALL:
                return HeldBack(
                    f"no device that scored it has the class {label!r}, of which {THEIR_RELEASE} "
                    f"finds {recall:.0%}. Those that have it may be offline"
                )
        return None

    def _no_evidence(self, release: Release) -> str:
        if self._evidence.dominated:
            return (
                f"too few devices have compared it with {THEIR_RELEASE}, and its scores are "
                "nearly all one device's"
            )
        common = sorted(release.scores.keys() & self._candidate.scores.keys())
        if common and self._evidence.scorers >= self._witnesses:
            return (
                f"it is not known whether a higher {common[0]} is better. Name the metric that "
                "decides under [stop], with its goal"
            )
        return f"it has no score in common with {THEIR_RELEASE}, so nothing shows it no worse"

    def _against_initial(self) -> HeldBack | None:
        """Untrained weights can have a high accuracy by chance, so the loss must be worse too."""
        initial = self._result.job.initial_scores
        losses = {name: value for name, value in initial.items() if name.endswith("loss")}
        findings = [*self._by_scores(initial, 0), *self._by_scores(losses, 0)]
        worse = [finding.worse for finding in findings if finding.worse]
        if worse and len(worse) == len(findings):
            return _held_back(worse[0], "the model that the job began with")
        return None

    def _brief_of(self, release: Release) -> Brief | None:
        try:
            blob = self._input.blobs.get(release.brief.digest)
            return None if blob is None else Brief.decode(blob)
        except UnreadableJob:
            return None

    def _on_test_file(self, release: Release, brief: Brief) -> Iterator[Finding]:
        evaluate, tested = self._input.host.evaluate, self._evidence.tested
        weights = self._input.blobs.get(release.weights.digest)
        if evaluate and tested and weights is not None:
            yield from self._judge(evaluate(brief, weights), brief.job, tested, names.TEST)

    def _by_scores(self, recorded: Mapping[str, float], examples: int) -> Iterator[Finding]:
        candidate = self._candidate
        count = min(filter(None, (examples, candidate.examples)), default=None)
        for prefix in ("", names.TEST):
            if prefix or self._evidence.scorers >= self._witnesses:
                known = None if prefix else count
                before, after = (_scored(s, prefix, known) for s in (recorded, candidate.scores))
                yield from self._judge(before, self._settings, after, prefix)

    def _judge(self, before: Scored, job: Job, after: Scored, prefix: str) -> Iterator[Finding]:
        old, new = Side(before, job), Side(after, self._settings)
        digest = self._candidate.weights.digest
        if compared := compare(digest, old, new):
            alone = Comparisons()
            alone.add("", compared)
            worse, margins = alone.worse(self._settings), alone.margins(digest, self._settings)
            yield Finding(
                worse and _prefixed(worse, prefix),
                [own._replace(figures=_prefixed(own.figures, prefix)) for own in margins],
            )


def _prefixed(worse: Worse, prefix: str) -> Worse:
    return worse._replace(metric=prefix + worse.metric)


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
    if worse.relative:
        loss = worse.before - worse.after
        return HeldBack(f"{where}its {worse.metric} is about {loss:.0%} worse than for {other}")
    cause = f". The loss is greatest on device {worse.because_of}" if worse.because_of else ""
    return HeldBack(f"{where}its {worse.metric} is {after}, against {before} for {other}{cause}")
