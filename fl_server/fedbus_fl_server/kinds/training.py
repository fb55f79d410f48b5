"""Training a network: devices return updates, and the primary moves the model by their total."""

import numpy as np

from fedbus_core.job_state import Budget, JobState
from fedbus_core.protocol.device import Announcement
from fedbus_core.screening import Scales, clip_factors, pack_stats, unpack_stats
from fedbus_core.secure.terms import LEEWAY, Layout
from fedbus_core.secure.updates import summed_update, update_layout, update_parts
from fedbus_core.tensors.update_codec import UpdateCodec
from fedbus_fl_server.aggregation import optimisers, privacy, staleness
from fedbus_fl_server.aggregation.fedavg import FedAvg, Groups
from fedbus_fl_server.aggregation.median import GeometricMedian
from fedbus_fl_server.aggregation.participation_counts import SECTION as PARTICIPATIONS
from fedbus_fl_server.aggregation.participation_counts import (
    ParticipationCounts,
    entries,
    pack_entries,
)
from fedbus_fl_server.aggregation.round_stats import RoundStats
from fedbus_fl_server.aggregation.scores import ScoreSums
from fedbus_fl_server.aggregation.update_sum import LEAST_NORM, UpdateSum
from fedbus_fl_server.kinds.kind import JobChanges, RoundInput, RoundResult, Unmasked
from fedbus_fl_server.kinds.scoring import Scoring
from fedbus_fl_server.secure.masked_sum import Answer
from fedbus_fl_server.secure.pooled_scores import PooledScores

LACKS_LIST = (
    "The job is refused: the devices need `{0}` under [data], and it has none. List them, or let "
    "`fedbus init DIR --from-fleet --target COLUMN` write a job that does."
)


class Training:
    """The server's half of a round of training."""

    def __init__(self, input: RoundInput) -> None:
        settings, manifest = input.brief.job, input.brief.manifest
        self._input, self._settings, self._manifest = input, settings, manifest
        self._codec = UpdateCodec(manifest, settings.compression)
        self._norm: float | None = None
        self.update_size = self._codec.largest
        self.screened = not settings.privacy  # limits drawn from devices' data would leak it
        precision = settings.compression.download
        self.download = None if precision == "none" else precision

    def aggregate(self) -> UpdateSum:
        aggregator = self._aggregator(self._input.job, None)
        return UpdateSum(self._manifest, self._codec, aggregator, ScoreSums(self._settings))

    def refusal(self, announcement: Announcement) -> str | None:
        if announcement.update is None or announcement.update.size > self.update_size:
            return "wrong_shape"
        return None if announcement.examples else "no_examples"

    def model_norm(self) -> float:
        if self._norm is None:
            self._norm = self._manifest.trained_norm(self._input.weights)
        return self._norm

    def masked_parts(self) -> tuple[Layout, int]:
        layout = update_layout(self._manifest)
        return layout, sum(part.size for part in layout)

    def unmasked(self, total: Unmasked, stats: RoundStats) -> UpdateSum | None:
        examples = sum(answer.examples for answer in total.answers)
        # A sum is never longer than its terms together.
        unseen = LEAST_NORM * examples
        for kind, part in update_parts(self._manifest).items():
            announced = sum(
                a.examples * self._factors(a)[kind] * a.norms[kind] for a in total.answers
            )
            if float(np.linalg.norm(total.sums[part.name].values)) > LEEWAY * announced + unseen:
                return None
        aggregate = self.aggregate()
        aggregate.sums = summed_update(self._manifest, total.sums)[None]
        aggregate.weights, aggregate.group_examples = [float(examples)], [examples]
        aggregate.scores = scores = PooledScores(self._settings, total)
        sizes = unpack_stats(stats.update_stats)
        stats.update_stats = pack_stats(one._replace(loss=scores.usual_loss) for one in sizes)
        return aggregate

    def _factors(self, answer: Answer) -> Scales:
        """What a device that follows the terms has multiplied its update by."""
        clip, terms = self._settings.aggregate.clip, self._input.job.masking
        fixed, typical = (
            (None, terms.baseline if terms else None) if clip == "auto" else (clip, None)
        )
        return clip_factors(answer.norms, answer.scales, fixed, typical)

    def finish(self, total: UpdateSum, result: RoundResult) -> JobChanges:
        job, settings = result.job, self._settings
        changes, budget = JobChanges(job), None
        if settings.privacy:
            budget = privacy.budget_for(result.opening, job.budget, settings.privacy, job.rounds)
        changes.by_examples = not settings.privacy and settings.aggregate.method == "mean"
        changes.committed = self._move_model(total, result, budget, changes)
        counts = self._count(result, budget, changes)
        if budget:
            self._spend(budget, counts, result, changes)
        else:
            changes.examples = sum(total.group_examples)
        Scoring(self._input, total.scores, result).end_round(changes)
        if not (changes.committed or job.committed) and (key := self._lacking_list(result)):
            changes.set(phase="stopped", notice=LACKS_LIST.format(key))
        return changes

    def _lacking_list(self, result: RoundResult) -> str | None:
        """The key of [data] without which most devices cannot read their files, now or later."""
        for key, error in ("classes", "unknown_label"), ("features", "no_features"):
            is_needed = 2 * result.stats.refused.get(error, 0) > result.opening.sampled
            if is_needed and not getattr(self._settings.data, key):
                return key
        return None

    def _aggregator(self, job: JobState, budget: Budget | None) -> FedAvg:
        settings = self._settings
        if settings.privacy:
            return privacy.PrivateMean(settings.privacy, budget, self._input.host.entropy)
        if settings.aggregate.method == "median":
            return GeometricMedian(settings.aggregate, self._manifest)
        if settings.round.fair_share:
            state = self._input.section(staleness.SECTION)
            rounds_left = job.rounds - job.committed
            return staleness.StaleUpdateBuffer(settings.aggregate, state, rounds_left)
        return FedAvg(settings.aggregate)

    def _move_model(
        self, total: UpdateSum, result: RoundResult, budget: Budget | None, changes: JobChanges
    ) -> bool:
        """False if the round is skipped."""
        stats, input = result.stats, self._input
        if total.sums is None or stats.updates < result.opening.min_updates:
            return False
        if stats.counts_twice():
            stats.refuse("device_at_two_sites", stats.updates)
            return False
        groups = Groups(total.sums, total.weights, total.group_examples)
        combined = self._aggregator(result.job, budget).combine(groups)
        optimiser = optimisers.Optimiser(
            self._settings.aggregate, self._manifest, input.section(optimisers.SECTION)
        )
        weights = optimiser.apply(input.weights, total.using_up(combined.update))
        if weights is None:
            stats.refuse("overflow", stats.updates)
            return False
        changes.set(weights=changes.attach(weights))
        changes.set_section(optimisers.SECTION, optimiser.state())
        changes.set_section(staleness.SECTION, combined.state)
        return True

    def _count(
        self, result: RoundResult, budget: Budget | None, changes: JobChanges
    ) -> ParticipationCounts:
        """Privacy and late updates need to know how often, and when, each device has counted."""
        counts, new = ParticipationCounts(self._input.section(PARTICIPATIONS)), b""
        if changes.committed and (budget or self._settings.round.max_staleness):
            new = result.stats.counted
        if budget:  # after a restore, a device knows better than the checkpoint what it has spent
            spent = [id for id, miss in result.stats.missed.items() if miss[1] == "privacy_budget"]
            new += pack_entries((id, 0, budget.participations) for id in spent)
        if new:
            data = counts.after(entries(new), budget.participations if budget else 0)
            changes.set_section(PARTICIPATIONS, data)
            return ParticipationCounts(data)
        return counts

    def _spend(
        self, budget: Budget, counts: ParticipationCounts, result: RoundResult, changes: JobChanges
    ) -> None:
        assert self._settings.privacy
        most, delta = int(counts.counts.max(initial=0)), self._settings.privacy.delta
        changes.epsilon = round(privacy.epsilon(most, budget.noise, delta), 4)
        # How well an update compresses depends on the data, so history must not show it.
        result.stats.bytes_up = result.stats.updates * self.update_size
        if not len(counts):
            return
        fleet = max(budget.fleet, len(counts))
        changes.set(budget=budget.model_copy(update={"fleet": fleet}))
        left = fleet - int((counts.counts >= budget.participations).sum())
        if left < result.opening.min_updates:
            changes.end(f"The job ended early: only {left} devices have privacy budget left.")
