"""Made-up rounds of one job: its models, its lines of history and its state."""

from fedbus_core.blob import Blob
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
