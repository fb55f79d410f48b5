"""Status, history, jobs and releases as text, and history as CSV."""

import csv
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, TextIO

from fedbus.cli.render.text import count, figure, figures, headline, printable, secrecy, table
from fedbus.client.history import COLUMNS, flat
from fedbus.client.status import FleetStatus
from fedbus_core.job_state import QUERIES
from fedbus_core.protocol.control import Summary

NAMED_HOLDERS = 3
# Where a spreadsheet could see a formula begin, whichever separator it assumes.
FORMULA = re.compile(r"(^|[;,])(?=[\s\"]*[=+\-@])")


def status_lines(status: FleetStatus) -> Iterator[str]:
    rows = [("Fleet", f"{status['fleet']} at {status['broker']}")]
    if status["leader"] is None:
        rows.append(("Leader", "none answers"))
        if last := status["last_known"]:
            rows.append(("Last known", f"{job_line(last)}; led by {last['leader']}"))
    else:
        rows += _fleet(status)
    rows += [("Gone", f"{d['role']} {d['id']}. {d['cure']}.") for d in status.get("gone", ())]
    if status["waiting"]:
        rows.append(("Waiting for", f"{status['waiting']}."))
    return table(rows + [("Warning", warning) for warning in status["warnings"]])


def _fleet(status: FleetStatus) -> Iterator[tuple[str, str]]:
    yield "Job", job_line(status)
    if status["job"]:
        holders = ", ".join(status["key_holders"])
        yield "Updates", secrecy(status["secure"]) + (f"; keys on {holders}" if holders else "")
    if now := status["progress"]:
        limits = now["thresholds"]
        yield (
            "Round",
            f"{status['round']}: {now['requests']} of {count(limits['devices'], 'request')}, "
            f"{count(now['updates'], 'update')}, {now['elapsed']:.0f} of {limits['seconds']:.0f} s",
        )
    if metrics := figures(status["metrics"]):
        yield "Metrics", metrics
    if released := status["released"]:
        earlier = not status["job"] or released["job"] != status["job"]["id"]
        yield "Released", f"round {released['round']}{' of an earlier job' * earlier}"
    for job in status["jobs"]:
        if job["id"] != status["job"]["id"]:
            waits = f"; waiting for {job['waiting']}." if job["waiting"] else ""
            yield "Also", job_line({"job": job, "phase": job["phase"]}) + waits
    standby = ", ".join(id for id in status["coordinators"] if id != status["leader"])
    yield "Leader", status["leader"] + (f"; standing by: {standby}" if standby else "")
    yield "Devices", f"{status['devices_online']:,} online"
    for id, view in status["servers"].items():
        held = (
            f"round {view['round']}, model {view['digest'][:8]}" if view["digest"] else "no model"
        )
        yield "Server", f"{id}: {held}, site {view['site']}"


def job_line(status: FleetStatus) -> str:
    if not (job := status["job"]):
        return "none"
    done = f"{job['committed']} of {count(job['rounds'], 'round')} committed"
    trees = f", {count(status['trees'], 'tree')}" if status.get("trees") else ""
    return f"{job_name(job)}: {status['phase']}, {done}{trees}{next_run(job)}"


def job_name(job: dict[str, Any]) -> str:
    return f"{job['name']}, run {job['run']}" if "run" in job else str(job["name"])


def next_run(job: dict[str, Any]) -> str:
    due = job.get("next_run")
    return f"; the next run is due at {datetime.fromtimestamp(due):%Y-%m-%d %H:%M}" if due else ""


def history_lines(lines: Sequence[Summary]) -> Iterator[str]:
    if not lines:
        return iter(["No round has ended yet."])
    by_round = sorted(lines, key=lambda line: line.round)
    names = headline({name: value for line in by_round for name, value in line.metrics.items()})
    rows: list[Sequence[object]] = [
        ("round", "outcome", "closed by", "updates", "seconds", *names, "refused")
    ]
    for line in lines:
        metrics = (figure(n, line.metrics[n]) if n in line.metrics else "" for n in names)
        refused = ", ".join(f"{number} {reason}" for reason, number in line.refused.items())
        counts = line.round, line.outcome, line.closed_by, line.updates, f"{line.seconds:.2f}"
        rows.append((*counts, *metrics, refused))
    return table(rows)


def jobs_lines(jobs: Sequence[dict[str, Any]], *, everything: bool = False) -> Iterator[str]:
    """Of the queries that have ended, only the newest of each kind, unless `everything`."""
    ended_kinds, left_out = set[str](), 0
    rows = [("id", "name", "phase", "rounds", "last round", "metrics")]
    for job in jobs:
        if job["kind"] in QUERIES and job["phase"] in ("finished", "stopped") and not everything:
            if job["kind"] in ended_kinds:
                left_out += 1
                continue
            ended_kinds.add(job["kind"])
        ended = f"{datetime.fromtimestamp(job['time']):%Y-%m-%d %H:%M}" if job["time"] else ""
        done, metrics = f"{job['committed']:,} of {job['rounds']:,}", figures(job["metrics"], 2)
        done = "-" if job["kind"] in QUERIES else done
        phase = job["phase"] + ", secure" * job["secure"]
        rows.append((job["id"], job_name(job), phase, done, ended, metrics))
    yield from table(rows)
    if left_out:
        yield from ("", f"--all adds {count(left_out, 'earlier run')} of `stats` and `evaluate`.")


def audit_lines(acts: Sequence[dict[str, Any]]) -> Iterator[str]:
    if not acts:
        return iter(["Nobody has given this fleet a command yet."])
    keys = "who", "action", "job", "name", "detail"
    rows = [
        (f"{datetime.fromtimestamp(act['time']):%Y-%m-%d %H:%M:%S}", *(act[k] or "" for k in keys))
        for act in acts
    ]
    return table([("time", *keys), *rows])


def audience(tags: Sequence[str], share: float) -> str:
    """The devices that a release is for."""
    tagged = f" with the tag{'s' * (len(tags) > 1)} {' and '.join(tags)}" if tags else ""
    return f"{'all' if share == 1 else f'{100 * share:g}% of the'} devices{tagged}"


def release_lines(releases: Sequence[dict[str, Any]]) -> Iterator[str]:
    if not releases:
        return iter(["Nothing has been released yet."])
    rows = [("model", "job", "name", "round", "for", "held by", "scores")]
    for release in releases:
        ids, current = release["devices"], release["current"]
        who = audience(release["tags"], release["share"]) if current else "not on offer"
        holders = count(len(ids), "device")
        if ids:
            holders += f": {', '.join(ids[:NAMED_HOLDERS])}{', ...' * (len(ids) > NAMED_HOLDERS)}"
        origin = release["job"], release["name"] or "-", release["round"]
        rows.append((release["model"], *origin, who, holders, figures(release["scores"], 3) or "-"))
    return table(rows)


def write_csv(lines: Sequence[Summary], file: TextIO) -> None:
    rows = [flat(line) for line in lines]
    columns = [*COLUMNS, *sorted({name for row in rows for name in row}.difference(COLUMNS))]
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name, "")) for name in columns] for row in rows)


def _cell(value: object) -> object:
    return FORMULA.sub(r"\1'", printable(value)) if isinstance(value, str) else value
