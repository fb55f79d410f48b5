"""What the primary makes of a round's scores: metrics, the best model, and warnings."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import msgpack

from fedbus_core import limits
from fedbus_core.blob import Blob, Buffer
from fedbus_core.job_state import Best
from fedbus_core.metrics import names
from fedbus_core.metrics.scored import Scored
from fedbus_core.onnx.plan import THRESHOLD
from fedbus_core.protocol.control import EVERYONE
from fedbus_core.protocol.wire import pack
from fedbus_core.release import main_scores
from fedbus_core.settings.stop import StopSettings
from fedbus_fl_server.aggregation import outliers
from fedbus_fl_server.aggregation.early_stopping import Judge, Standing
from fedbus_fl_server.aggregation.scores import DeviceScores, ScoreSums
from fedbus_fl_server.kinds.kind import JobChanges, RoundInput, RoundResult

SECTION = "best"  # each device's score of the best model, which is too much for the job's state
GROWTH = 1.1
NAMED = 5  # devices in a warning


class Model(NamedTuple):
    """One of a job's models, and the round that made it."""

    round: int
    weights: Blob


class Scoring:
    """One round's scores. Devices scored the model that it began with."""

    def __init__(
        self,
        input: RoundInput,
        total: ScoreSums,
        result: RoundResult,
        detailed: int = names.DETAILED,
    ) -> None:
        self._input, self._result, self._settings = input, result, input.brief.job
        # Metrics take no noise, so under privacy none of the devices' is published.
        self._total = total = ScoreSums(self._settings) if self._settings.privacy else total
        self._scored = Model(result.job.round, result.job.weights)
        self._far: dict[str, Collection[str]] = {}  # devices, by metric
        self._tested: dict[str, float] = {}
        self._tested_model = self._scored
        self._of_devices = total.metrics(detailed)
        if thresholds := total.by_device(THRESHOLD):
            threshold, self._far[THRESHOLD] = outliers.anomaly_threshold(thresholds)
            if total.anonymous and not self._far[THRESHOLD]:
                # The pooled mean is exact, but a device with a great weight could pull it far.
                pooled = self._of_devices.get(THRESHOLD, threshold)
                threshold = min(max(pooled, threshold / 2), threshold * 2)
            self._of_devices[THRESHOLD] = threshold
        elif total.anonymous and total.scorers:  # nothing shows whether one device has set it
            self._of_devices.pop(THRESHOLD, None)
        stored = input.section(SECTION)
        self._best_devices: DeviceScores = msgpack.unpackb(stored, use_list=False) if stored else {}

    @property
    def metrics(self) -> dict[str, float]:
        return self._of_devices | self._tested

    def end_round(self, changes: JobChanges, *, is_scored: bool = True) -> None:
        """Devices scored the model before the round, and the server scores the one after."""
        job, stop = self._result.job, self._settings.stop
        # Under privacy, nothing that follows from an uncommitted draw of noise may be published.
        if changes.committed and not self._settings.privacy:
            new = changes.job.weights
            self.test(Model(self._result.opening.number, new), changes.blobs[new.digest])
        else:
            self.test(Model(job.round, job.weights), self._input.weights)
        changes.metrics, changes.of_training = self.metrics, self._total.of_training()
        if job.weights == job.initial and changes.committed:
            changes.set(initial_scores=main_scores(self.metrics_of(job.initial)))
        if changes.committed and stop and (reason := self.keep_best(stop, changes)):
            changes.end(reason)
        if is_scored:
            self.report(changes)

    def test(self, model: Model, weights: Buffer) -> Scored | None:
        """Scores a model on the server's test file, if it has one."""
        if (evaluate := self._input.host.evaluate) is None:
            return None
        scored = evaluate(self._input.brief, weights)
        self._tested_model, self._tested = model, scored.metrics(self._settings, names.TEST)
        return scored

    def metrics_of(self, weights: Blob) -> dict[str, float]:
        """Those of this round's metrics that are of that model."""
        of_devices = self._of_devices if weights == self._scored.weights else {}
        return of_devices | (self._tested if weights == self._tested_model.weights else {})

    def keep_best(self, stop: StopSettings, changes: JobChanges) -> str | None:
        """Sets the job's best model. Returns the reason to end the job, if there is one."""
        job, name = changes.job, stop.metric
        if name not in self.metrics:
            return None
        model = self._tested_model if name in self._tested else self._scored
        if (standing := self._standing(name)) is None:
            return None
        best = job.best
        judge = Judge(stop, standing, best.first_size if best else 0)
        self._far[name] = judge.far
        size = best.first_size if best and best.first_size else judge.size
        asked_all = name not in self._tested and self._result.opening.cutoff == EVERYONE
        scored_by = (self._total.scorers, self._total.examples) if asked_all else None
        if best and _has_grown(best.scored_by, scored_by):
            best = None  # it may be of no use to the devices that were away
        marks = judge.best_marks(best.marks if best else ())
        if best is None or judge.beats(Standing(best.scores[name], self._best_devices), asked_all):
            best = Best(
                round=model.round,
                weights=model.weights,
                scores={},
                first_size=size,
                scored_by=scored_by,
            )
            changes.set_section(SECTION, pack(standing.devices))
        else:
            unbeaten = 0 if best.marks and marks != best.marks else best.unbeaten + 1
            best = best.model_copy(update={"unbeaten": unbeaten})
        # Devices score a model a round after the server does.
        scores = best.scores | self.metrics_of(best.weights)
        changes.set(best=best.model_copy(update={"scores": scores, "marks": marks}))
        if stop.target is not None and not job.past_target and judge.meets(stop.target):
            return f"The job ended early: {name} reached {scores[name]:.4g} in round {best.round}."
        # A tree's deeper levels often gain nothing, so patience counts whole trees.
        levels = self._settings.trees.depth if self._settings.trees else 1
        if stop.patience and best.unbeaten >= stop.patience * levels:
            return f"The job ended early: no better {name} since round {best.round}."
        return None

    def report(self, changes: JobChanges) -> None:
        """Names the devices whose scores are amiss, and sets the job's warnings."""
        faults = dict.fromkeys(self._total.malformed, "wrong_tally")
        if not self._total.anonymous:
            faults |= {device: "far_off" for far in self._far.values() for device in sorted(far)}
        for device, fault in faults.items():
            if device not in self._result.stats.faults:
                self._result.stats.name(device, fault)
        if changes.committed or self._result.job.closing:
            changes.set(score_warnings=tuple(self._warnings(changes.job.best)))

    def _standing(self, name: str) -> Standing | None:
        """None if one device may have made the figure."""
        value, total = self.metrics[name], self._total
        if name in self._tested:
            return Standing(value)
        squared = not (devices := total.by_device(name))
        if devices := devices or total.squared_errors:
            return Standing(value, devices, (), squared, total.anonymous, total.dominated)
        if total.anonymous and total.scorers:
            return None
        return Standing(value, without_each=total.without_each(name))

    def _warnings(self, best: Best | None) -> Iterator[str]:
        total, stop, stats = self._total, self._settings.stop, self._result.stats
        built_in = self._input.brief.plan and stats.updates > stats.late
        expected = (total.without_data or built_in) and not self._settings.privacy
        if expected and not (total.scorers or self._tested or total.withheld):
            secure = self._settings.secure
            few = (
                f"fewer than {secure.min_devices} devices hold"
                if secure
                else "no device that took part holds"
            )
            yield (
                f"The model is not scored, since {few} out any examples. "
                "Raise [data] holdout, or give the devices more data."
            )
        if total.withheld:
            yield (
                "Some of the newest scores stay masked. Nearly the same devices have summed them "
                "before, so a second sum would show the scores of the others."
            )
        if total.unranked:
            yield (
                "The AUC is left out. The model gives many examples nearly the same score, and "
                "under [secure] their order is lost."
            )
        if stop and best is None and stop.metric not in self.metrics:
            unlike = tuple(prefix for prefix in names.PER_CLASS if prefix not in stop.metric)
            known = sorted(
                self.metrics, key=lambda n: n.removeprefix(names.TEST).startswith(unlike)
            )
            yield (
                f"No round has the [stop] metric {stop.metric!r}, so it stops nothing. "
                f"There are: {_some(known, 12) or 'none'}."
            )
        failed = {id: why for id, why in stats.faults.items() if why in stats.refused}
        if self._result.job.is_query:  # it has no history to name those that were late or left out
            failed = {id: why for id, (_, why) in stats.missed.items()} | failed
        if failed and self._result.job.closing:
            where = f"{_some(sorted(failed))} ({_some(sorted(set(failed.values())))})"
            yield (
                f"The model could not be scored on {where}."
                if self._result.job.is_query
                else f"The final model could not be scored on {where}. A device whose own model "
                "works keeps it."
            )
        if total.left_out:
            yield (
                f"The devices report more than {limits.METRICS} metrics between them, so some are "
                f"left out, such as {total.left_out!r}. Use the same names on every device."
            )
        if total.malformed:
            yield (
                f"The tally of {_some(total.malformed)} is malformed, so the metrics of classes "
                "and the RMSE are left out. Mend the agent there."
            )
        for name, far in self._far.items():
            if far:
                some = f"{len(far)} of the devices" if total.anonymous else _some(sorted(far))
                yield (
                    f"The {name} of {some} is far from the other devices', and does "
                    "not decide for the fleet. Check the data there."
                )


def _has_grown(before: tuple[int, int] | None, now: tuple[int, int] | None) -> bool:
    """Whether more devices score, and have brought a fair part of the held-out examples."""
    return bool(before and now and now[0] > before[0] and now[1] > GROWTH * before[1])


def _some(items: list[str], most: int = NAMED) -> str:
    return ", ".join(items[:most]) + (" and others" if len(items) > most else "")
