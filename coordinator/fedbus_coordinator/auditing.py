"""Writes each operator's command into the record, and moves full pages of them to the archive."""

import re

from fedbus_core.audit import PAGE_ACTS, Act, AuditPage
from fedbus_core.blob import Blob
from fedbus_core.consensus.record import Record, Voters
from fedbus_core.protocol.operator import Command

SEAT = re.compile(r"\.\d+$")  # tells apart the commands that one operator runs at a time


def with_act(
    record: Record, before: Record | None, command: Command, operator: str, now: float
) -> Record:
    """`record` is what the command has made of `before`."""
    if before and command.verb == "revoke" and command.revoked == before.revoked:
        return record  # `fleet revoke` and `fleet serve` may both tell of one revocation
    subject = command.submission or (command.candidate and record.find(command.candidate.job))
    job = command.candidate.job if command.candidate else command.job
    if before and command.verb in ("pause", "resume", "stop", "extend"):
        subject = before.find(job) if job else before.default_job()
    act = Act(
        time=round(now, 3),
        who=SEAT.sub("", operator),
        action=command.verb,
        job=subject.id if subject else job,
        name=subject.name[:100] if subject else None,
        detail=_detail(command),
    )
    return record.model_copy(update={"acts": (*record.acts, act)})


def filing(record: Record, id: str, voters: Voters) -> tuple[Record, str] | None:
    """The next record without its acts, and their page for the servers to store."""
    if len(record.acts) < PAGE_ACTS:
        return None
    text = AuditPage(acts=record.acts, previous=record.audit).model_dump_json()
    return record.child(id, voters, acts=(), audit=Blob.of(text.encode())), text


def _detail(command: Command) -> str | None:
    if new := command.submission:
        return new.kind if new.is_query else f"{new.kind}, {new.rounds} rounds, for {new.model!r}"
    if own := command.candidate:
        tags = f", tags {' '.join(own.tags)}" * bool(own.tags)
        share = f", share {own.share:g}" * (own.share < 1)
        return f"round {own.round}, as {own.model!r}{tags}{share}"
    if command.verb == "extend":
        return f"{command.rounds} more rounds"
    return command.names
