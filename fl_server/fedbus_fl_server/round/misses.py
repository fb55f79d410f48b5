"""Who did not count in full in a round on this server, and why."""

from collections.abc import Iterable, Iterator

from fedbus_core.settings.round import RoundSettings
from fedbus_fl_server.aggregation.missed_turns import Miss
from fedbus_fl_server.round.participants import Participants, Stage
from fedbus_fl_server.round.updates import Counted

_CAUSES = {Stage.WORKING: "late", Stage.GONE: "gone"}


def misses(
    settings: RoundSettings, participants: Participants, counted: Iterable[Counted]
) -> Iterator[tuple[str, Miss]]:
    for participant in participants.at(Stage.PASSED, Stage.WORKING, Stage.GONE, Stage.REFUSED):
        cause = participant.refusal or _CAUSES[participant.stage]
        if cause != "has_a_server":  # then it counts there
            yield participant.id, (1.0, cause)
    for update in counted:
        if update.staleness and settings.fair_share:
            yield update.device, (1 - update.scale * (1 + update.staleness), "busy")
        elif update.staleness:
            yield update.device, (1 - update.scale / (1 + update.staleness) ** 0.5, "stale")
        elif update.scale < 1:
            yield update.device, (1 - update.scale, "scaled")
