import asyncio
from types import SimpleNamespace

import pytest

from fedbus.client.history import Follower, parse_history
from fedbus_core.errors import FedbusError
from tests.core.consensus.records import record
from tests.fedbus.rounds import job, text


class Script:
    """A client that hears these jobs in turn, and whose servers hold five lines of history."""

    state = None

    def __init__(self, *jobs):
        self.jobs, self.fetches, self.on_state = list(jobs), 0, []

    async def until(self, condition):
        while not condition():
            self.record = record("r", job=self.jobs.pop(0))
            self.on_state[0](SimpleNamespace(committed=self.record, settled=True))

    async def ready(self):
        return SimpleNamespace(committed=self.record)

    async def view(self, blob, name):
        self.fetches += 1
        return "".join(map(text, range(1, 6))).encode()

    def follow(self):
        async def rounds():
            return [line.round async for line in Follower(self, "j")]

        return asyncio.run(rounds())


def test_following_fills_a_gap_from_the_history_and_repeats_no_line():
    client = Script(job(1), job(1), job(4), job(5), job(5, phase="finished"))

    assert client.follow() == [1, 2, 3, 4, 5]
    assert client.fetches == 1


def test_following_ends_when_another_job_has_taken_the_fleet():
    with pytest.raises(FedbusError, match="no longer has this job"):
        Script(job(1), job(1, id="other")).follow()


def test_a_damaged_line_of_history_is_left_out():
    data = text(1).encode() + b'{"round": \xff\n' + text(3).encode()

    assert [line.round for line in parse_history(data)] == [1, 3]
