"""Keeps the best model by the job's [stop] metric, and says when to stop."""

from collections.abc import Mapping

from fedbus_core.blob import Blob
from fedbus_core.job_state import Best
from fedbus_core.settings.stop import StopSettings


def best_of(
    settings: StopSettings,
    best: Best | None,
    round: int,
    weights: Blob,
    scores: Mapping[str, float],
) -> Best | None:
    """After one more model has been scored."""
    value = scores.get(settings.metric)
    if value is None:
        return best
    if best is None or settings.better(value, best.scores[settings.metric]):
        return Best(round=round, weights=weights, scores=dict(scores))
    return best.model_copy(update={"unbeaten": best.unbeaten + 1})


def reason_to_stop(settings: StopSettings, best: Best | None, past_target: bool) -> str | None:
    if best is None:
        return None
    value = best.scores[settings.metric]
    target = None if past_target else settings.target
    if target is not None and not settings.better(target, value):
        return f"The job ended early: {settings.metric} reached {value:.4g} in round {best.round}."
    if settings.patience and best.unbeaten >= settings.patience:
        return f"The job ended early: no better {settings.metric} since round {best.round}."
    return None
