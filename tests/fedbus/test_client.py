import asyncio
import csv
import io
from types import SimpleNamespace

import pytest

from fedbus.cli.render.tables import history_lines, write_csv
from fedbus.client.history import Follower, parse_history
from fedbus.client.models import choose
from fedbus_core.blob import Blob
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import JobState
from fedbus_core.protocol.control import Summary
from fedbus_core.settings.round import RoundSettings


def model(round):
    return Blob.of(bytes([round]) * 4)


def line(round, **fields):
    counts = ("requests", "updates", "examples", "seconds", "time", "bytes_up", "bytes_down")
    plain = dict.fromkeys([*counts, "scaled"], 1) | {
        "job": "j",
        "round": round,
        "outcome": "committed",
        "closed_by": "count",
        "servers": {"s1": 1},
        "primary": "s1",
        "thresholds": {"devices": 1, "seconds": 5},
        "refused": {},
        "faults": {},
        "digest": model(round).digest,
        "metrics": {},
    }
    return Summary.model_validate(plain | fields)


def text(round):
    return line(round).encode().decode() + "\n"


def job(round, **fields):
    blobs = {"brief": model(99), "weights": model(round), "initial": model(0)}
    plain = {"id": "j", "name": "job", "rounds": 5, "seed": 0, "settings": RoundSettings()}
    return JobState(**plain | blobs | {"round": round, "line": text(round)} | fields)


class Script:
    """A client that hears these jobs in turn, and whose servers hold five lines of history."""

    state = None

    def __init__(self, *jobs):
        self.jobs, self.fetches = list(jobs), 0

    async def until(self, condition):
        while not condition():
            record = SimpleNamespace(job=self.jobs.pop(0))
            self.on_state(SimpleNamespace(committed=record, settled=True))

    async def fetch(self, blob, name):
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


def test_a_model_comes_with_the_scores_that_the_next_committed_round_gave_it():
    history = [
        line(1, metrics={"loss": 9}),
        line(2, outcome="skipped", digest=model(1).digest),
        line(3, metrics={"loss": 5, "train_loss": 4, "test_loss": 3}),
    ]
    finished = job(3, scores={"loss": 1})

    choices = [choose(finished, history, round) for round in range(4)]

    assert [choice.weights for choice in choices] == [model(0), model(1), model(1), model(3)]
    assert [choice.scores for choice in choices] == [{"loss": n} for n in (9, 5, 5, 1)]


@pytest.mark.parametrize("separator", ",;\t")
def test_no_text_in_the_csv_is_a_formula(separator):
    names = ["=1+1", "a;=1+1", "b, @SUM(1)", "c\t-1", 'd;"+1', "e\n=1"]
    lines = [line(1, metrics=dict.fromkeys(names, 2.5), faults={"d1": names[1]}, digest="=1")]

    write_csv(lines, file := io.StringIO())

    rows = list(csv.reader(io.StringIO(file.getvalue()), delimiter=separator))
    assert len(rows) == 2
    assert not [cell for row in rows for cell in row if cell.strip().startswith(tuple("=+-@"))]


def test_numbers_in_the_csv_stay_numbers():
    write_csv([line(1), line(2, metrics={"reward": -0.5})], file := io.StringIO())

    rows = csv.DictReader(io.StringIO(file.getvalue()))
    assert [(row["round"], row["metrics.reward"]) for row in rows] == [("1", ""), ("2", "-0.5")]


def test_a_metrics_name_cannot_move_the_cursor():
    header, _ = history_lines([line(1, metrics={"\x1b[2J\n": 1})])

    assert "\\x1b[2J\\n" in header
