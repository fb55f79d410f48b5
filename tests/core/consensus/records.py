"""Short ways to write voters, ballots, records and votes in a table."""

import json

from fedbus_core.blob import Blob
from fedbus_core.consensus.record import Record, VoterId
from fedbus_core.consensus.vote import NO_BALLOT, Ballot, Vote
from fedbus_core.job_state import JobState
from fedbus_core.protocol.control import Report, State, Step
from fedbus_core.protocol.wire import RECORDS_VERSION


def voter(letter):
    """A small letter is a server, and a capital a coordinator."""
    return VoterId(f"{'server' if letter.islower() else 'coordinator'}:{letter}:disk")


def voters(letters):
    return tuple(map(voter, letters))


def ballot(attempt, term=1):
    return Ballot(term, "leader", "boot", attempt)


def job(**fields):
    weights = Blob.of(b"weights")
    usual = {"id": "job", "name": "demo", "rounds": 5, "seed": 0, "settings": {}}
    blobs = {"brief": Blob.of(b"brief"), "weights": weights, "initial": weights}
    return JobState(**usual | blobs | fields)


def record(id, by="abc", **fields):
    return Record(**{"id": id, "lineages": ("fleet",), "voters": voters(by)} | fields)


def vote(letter, promised=0, committed=None, proposal=None, accepted=0):
    """`promised` and `accepted` are attempts of one term."""
    return Vote(
        voter=voter(letter),
        promised=ballot(promised) if promised else NO_BALLOT,
        committed=committed,
        proposal=proposal,
        accepted=ballot(accepted) if accepted else NO_BALLOT,
    )


def report(**fields):
    return Report(**{"session": "session", "sequence": 1} | fields)


def state(attempt, committed=None, proposal=None, *, servers="ab", **step):
    """What the leader says. With a proposal it has a step, whose primary is the first server."""
    step |= {"servers": {}, "primary": servers[0], "voters": (), "proposal": proposal}
    said = State(
        phase="idle",
        round=0,
        leader="leader",
        devices_online=0,
        servers={id: {} for id in servers},
        coordinators=(),
        records=RECORDS_VERSION,
        ballot=ballot(attempt),
        sequence=1,
        leader_session="session",
        settled=True,
        step=Step(**step) if proposal else None,
        committed=committed,
    )
    return State(**json.loads(said.encode()))  # as a receiver has it, sharing no objects


# A committed record, two rival proposals for its child, and a child of one of those.
BASE = record("base", parent="before", serial=4)
RED = record("red", parent="base", serial=5)
BLUE = record("blue", parent="base", serial=5)
LATER = record("later", parent="red", serial=6)
