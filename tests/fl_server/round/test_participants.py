import pytest

from fedbus_core.protocol.device import Announcement
from fedbus_core.screening import UNSCALED
from fedbus_fl_server.round.participants import Participants, Stage

ANNOUNCEMENT = Announcement(job="job", round=1)
EVENTS = {
    "decline": lambda all, one: all.pass_over(one, "busy"),
    "request": lambda all, one: all.admit(one, 0.0),
    "hold": lambda all, one: all.hold(one, ANNOUNCEMENT),
    "upload": lambda all, one: all.upload(one, ANNOUNCEMENT, UNSCALED),
    "add": lambda all, one: all.add(one, UNSCALED),
    "count": lambda all, one: all.decide(one, None),
    "refuse": lambda all, one: all.decide(one, "too_large"),
    "withdraw": Participants.withdraw,
    "drop": lambda all, one: all.drop_off(one, 1.0),
    "give_up": Participants.give_up,
    "return": Participants.take_back,
    "close": lambda all, one: all.close(),
    "reopen": lambda all, one: all.reopen(),
}


def after(story):
    participants = Participants()
    participants.reopen()
    device = participants.invite("d", 0.0, awaited=True)
    for event in story.split():
        EVENTS[event](participants, device)
    return participants


@pytest.mark.parametrize(
    ("story", "stage", "requests", "owing"),
    [
        ("", Stage.INVITED, 0, 0),
        ("decline", Stage.PASSED, 0, 0),
        ("close request", Stage.PASSED, 0, 0),
        ("decline request", Stage.WORKING, 1, 1),
        ("decline close request", Stage.PASSED, 0, 0),
        ("request request", Stage.WORKING, 1, 1),
        ("request decline", Stage.WORKING, 1, 1),
        ("request close reopen", Stage.WORKING, 1, 1),
        ("request hold", Stage.HELD, 1, 1),
        ("request upload request", Stage.UPLOADING, 1, 1),
        ("request upload withdraw", Stage.WORKING, 1, 1),
        ("request upload add", Stage.ADDING, 1, 1),
        ("request add count request return reopen", Stage.COUNTED, 1, 0),
        ("request refuse request", Stage.REFUSED, 1, 0),
        ("request drop", Stage.WORKING, 1, 1),
        ("request drop give_up", Stage.GONE, 1, 0),
        ("request drop give_up return", Stage.WORKING, 1, 1),
        ("request hold drop give_up return", Stage.WORKING, 1, 1),
        ("request upload drop give_up return", Stage.UPLOADING, 1, 1),
        ("request upload drop give_up withdraw", Stage.GONE, 1, 0),
        ("request upload drop give_up withdraw return", Stage.WORKING, 1, 1),
    ],
)
def test_a_device_has_one_stage_and_the_counts_follow_it(story, stage, requests, owing):
    participants = after(story)
    assert participants.at(*Stage) == participants.at(stage) == [participants.get("d")]
    assert participants.get("d").stage == stage
    assert (participants.requests, participants.owing) == (requests, owing)
    assert participants.admitted() == ["d"] * requests


@pytest.mark.parametrize("story", ["close reopen", "reopen", "decline reopen"])
def test_a_device_that_was_not_admitted_is_forgotten_in_a_new_attempt(story):
    participants = after(story)
    assert participants.get("d") is None and not any(participants.counts())


@pytest.mark.parametrize(
    ("story", "away"),
    [
        ("request drop", {"d": 1.0}),
        ("drop", {}),
        ("request drop return", {}),
        ("request add drop count", {}),
        ("request add count drop", {}),
    ],
)
def test_a_round_waits_for_the_return_only_of_a_device_that_owes_it(story, away):
    assert after(story).away == away
