"""A valid example of each message, as the plain values that travel."""

from fedbus.fleet import enrolment
from fedbus.fleet.revocation import holders, keeper
from fedbus_core.protocol import control, device, operator, secure, transfer, wire

TYPES = {
    kind.type: kind
    for module in (control, device, operator, secure, transfer, enrolment, holders, keeper)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, wire.Message) and hasattr(kind, "type")
}

DIGEST = "0123456789abcdef" * 2
BRIEF, WEIGHTS = {"digest": "b" * 32, "size": 900}, {"digest": DIGEST, "size": 70_000}
BALLOT = [2, "c1", "boot", 3]
ROUND = {"job": "job", "round": 4}
THRESHOLDS = {"devices": 13, "seconds": 61.5}
EDITION = ["fleet", 1, 9, "record"]
VOTERS = ["coordinator:c1:disk", "server:s1:disk", "server:s2:disk"]
PULL = {"name": DIGEST, "start": 1024, "end": 70_000, "chunk": 32_768}
NEW_JOB = {
    "id": "job",
    "name": "demo",
    "kind": "train",
    "requires": {"devices": ["masks"], "daemons": ["trees"]},
    "rounds": 20,
    "seed": 7,
    "settings": {"devices": 10, "seconds": "auto", "tags": ["wrist"]},
    "brief": BRIEF,
    "weights": WEIGHTS,
    "fleet_size": 30,
}
RECORD = {
    "id": "record",
    "parent": "parent",
    "lineages": ["fleet"],
    "era": [1, "era"],
    "serial": 9,
    "voters": VOTERS,
    "command": "command",
    "job": NEW_JOB | {"initial": WEIGHTS, "round": 3, "line": "{}\n", "sections": {"a": BRIEF}},
    "revoked": BRIEF,
}
TRIGGER = ROUND | {
    "ballot": BALLOT,
    "primary": "s1",
    "requests": 13,
    "thresholds": THRESHOLDS,
    "now": True,
    "closed_by": "timer",
}
VIEW = {"round": 3, "digest": DIGEST, "site": "north", "devices": 30, "eligible": 28}
VIEW |= {"trouble": "its disk is full", "copied": ["d7"], "lacking": ["d8"], "dropped": 2}
COUNTS = ["selection", "uninvited", "pending", "requests", "working", "owing", "announced", "held"]

HOLDER = {"role": "server", "id": "s1", "key": "ab" * 32, "site": "north", "proof": b"proof"}

EXAMPLES = {
    "holders_query": {},
    "holders": {"holders": [HOLDER]},
    "noted": {"devices": DIGEST, "refused": True},
    "unmask": {"devices": DIGEST, "noted": [0, 2], "streams": [1, 2], "credit": 15_360},
    "stream_sum": {"devices": DIGEST, "streams": [0], "total": BRIEF, "unopened": ["d7"]},
    "status": {
        "online": False,
        "session": "session",
        "clean": True,
        "version": "0.1.0",
        "boot": "boot",
        "features": ["masks"],
        "released": EDITION,
        "model": ["job", 2],
        "counted": ["job", 3],
        "tags": ["wrist"],
        "error": "trainer_error:KeyError",
    },
    "rollcall": {"spread": 1.5},
    "invite": ROUND
    | {
        "ballot": BALLOT,
        "duty": "train",
        "brief": BRIEF,
        "weights": WEIGHTS,
        "sketch": {
            "digest": DIGEST,
            "packed": WEIGHTS,
            "difference": {"base": DIGEST, "packed": BRIEF},
        },
        "oldest": 2,
        "upload": 70_000,
        "chunk": 65_536,
        "credit": 60_000,
        "everyone": True,
    },
    "request": ROUND | {"pulls": [PULL], "shared": True},
    "decline": ROUND | {"reason": "busy"},
    "announcement": ROUND
    | {
        "failure": "not_finite",
        "update": WEIGHTS,
        "staleness": 1,
        "examples": 120,
        "norms": [0.5, 0.25, 8.0],
        "scores": {"loss": [0.75, 30.0]},
        "held_out": 30,
        "unweighed": True,
        "tally": b"\x01\xff",
        "data": b"\x00\xff",
    },
    "receipt": ROUND | {"ballot": BALLOT, "refused": "too_large"},
    "delivery": {
        "release": ROUND
        | {
            "edition": EDITION,
            "brief": BRIEF,
            "weights": WEIGHTS,
            "scores": {"loss": 0.75},
            "tags": ["wrist"],
        }
    },
    "pull": PULL,
    "chunk": {"name": DIGEST, "offset": 1024, "data": b"\x00\xff"},
    "missing": {"name": DIGEST},
    "echo": {"sent": 4096, "padding": b"\x00\xff"},
    "first_trigger": TRIGGER,
    "second_trigger": ROUND
    | {"ballot": BALLOT, "outcome": "committed", "digest": DIGEST, "record": "record"},
    "summary": ROUND
    | {
        "outcome": "committed",
        "closed_by": "count",
        "requests": 13,
        "updates": 10,
        "late": 1,
        "examples": 1200,
        "servers": {"s1": 6, "s2": 4},
        "primary": "s1",
        "thresholds": THRESHOLDS,
        "first_trigger": 0.5,
        "seconds": 3.25,
        "time": 1_700_000_000.5,
        "bytes_up": 700_000,
        "bytes_down": 910_000,
        "refused": {"too_large": 1},
        "scaled": 2,
        "faults": {"d7": "too_large"},
        "digest": DIGEST,
        "metrics": {"loss": 0.75},
        "epsilon": 1.5,
    },
    "state": ROUND
    | {
        "phase": "running",
        "digest": DIGEST,
        "reason": {"code": "server", "what": "a server", "cure": "Start one"},
        "waiting": "a server. Start one",
        "alerts": [{"code": "no_spare", "text": "Start a standby."}],
        "warnings": ["Start a standby."],
        "leader": "c1",
        "devices_online": 30,
        "servers": {"s1": VIEW},
        "coordinators": ["c1", "c2"],
        "records": wire.RECORDS_VERSION,
        "ballot": BALLOT,
        "sequence": 80,
        "leader_session": "session",
        "host": "s1",
        "settled": True,
        "step": {
            "servers": {"s1": {"session": "session", "site": "north", "reloads": 1}},
            "primary": "s1",
            "voters": VOTERS,
            "round": {
                "number": 4,
                "duty": "train",
                "thresholds": THRESHOLDS,
                "wanted": 10,
                "sampled": 13,
                "cap": 600.0,
                "min_updates": 5,
                "connected": 28,
                "cutoff": 2**52,
                "trigger": TRIGGER,
                "requests": 13,
                "updates": 9,
                "elapsed": 2.5,
            },
            "proposal": RECORD,
            "operator": "op",
            "archived": "{}",
            "witness": True,
        },
        "committed": RECORD,
    },
    "report": {
        "session": "session",
        "sequence": 80,
        "features": ["trees"],
        "vote": {
            "voter": VOTERS[1],
            "promised": BALLOT,
            "committed": RECORD,
            "proposal": RECORD,
            "accepted": BALLOT,
        },
        "holds": ["record"],
        "intact": RECORD,
        "unreadable": {"job": "it is too new"},
        "view": VIEW,
        "age": 12.5,
        "reloads": 1,
        "leaving": True,
        "counts": {name: count for count, name in enumerate(COUNTS, 1)}
        | {"ballot": BALLOT, "job": "job", "round": 4, "updates": 9, "sealed": True}
        | {"ranks": b"\xff" * 8, "update_stats": b"\x80" * 16},
    },
    "offer": ROUND | {"ballot": BALLOT, "head": BRIEF, "body": WEIGHTS},
    "proposal": {"ballot": BALLOT, "record": RECORD},
    "query": {},
    "census_query": {"after": "d6"},
    "census": {
        "site": "north",
        "after": "d6",
        "devices": [
            {
                "id": "d7",
                "online": True,
                "heard": 0.5,
                "version": "0.1.0",
                "tags": ["wrist"],
                "counted": ["job", 3],
                "holds": {"model": ["job", 2]},
                "error": "too_large",
            }
        ],
        "more": True,
    },
    "settings_query": {"brief": DIGEST},
    "settings": {"brief": DIGEST, "values": {"train.epochs": "2"}},
    "command": {
        "id": "command",
        "verb": "submit",
        "after": "earlier",
        "submission": NEW_JOB,
        "candidate": {"job": "job", "round": 2, "brief": BRIEF, "weights": WEIGHTS, "share": 0.5},
        "rounds": 5,
        "revoked": BRIEF,
    },
    "refusal": {"command": "command", "reason": "Another command came first."},
    "application": {"ticket": "ticket", "id": "d7", "request": "a request"},
    "renewal": {"certificate": "a certificate"},
    "answer": {"ticket": "ticket", "certificate": "a certificate", "refused": "no", "seconds": 2.5},
    "revocations": {"size": 9, "start": 3, "data": b"a part"},
    "acknowledgement": {"open_for": 1.5},
    "revoked_keys": {"digests": [DIGEST]},
}
