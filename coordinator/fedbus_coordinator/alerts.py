"""The warnings in status: what threatens the fleet or its job, and the cure."""

from collections.abc import Collection, Iterable, Iterator

from fedbus_coordinator.consensus.quorum import majority
from fedbus_coordinator.holders import absent_holders
from fedbus_coordinator.membership import Membership
from fedbus_core.consensus.record import Record, VoterId
from fedbus_core.job_state import GO_ON, JobState
from fedbus_core.limits import MOST_NAMED
from fedbus_core.protocol.control import Summary
from fedbus_core.protocol.reasons import Alert, AlertCode
from fedbus_core.release import held_back_notice
from fedbus_core.secure.holders import HOLDERS, NEEDED

LEAST_MISSED = 3  # turns, before a running job names a device

Found = Iterator[tuple[AlertCode, str]]


def alerts(
    committed: Record | None, members: Membership, present: Collection[VoterId], coordinators: int
) -> tuple[Alert, ...]:
    found = [*_of_daemons(committed, members), *_of_devices(members)]
    jobs = committed.jobs if committed else ()
    going, latest = [job for job in jobs if not job.over], committed and committed.latest()
    if committed and going:
        found += _no_spare(committed, present, coordinators)
    of_jobs = []
    for job in (job for job in jobs if not job.over or job is latest):
        name = f"{job.name}: " * (len({other.id for other in (*going, job)}) > 1)
        of_jobs += [Alert(code=c, text=name + t, job=job.id) for c, t in _of_job(job, members)]
    return (*of_jobs, *(Alert(code=code, text=text) for code, text in found))


def _of_job(job: JobState, members: Membership) -> Found:
    yield from ((AlertCode.NOTICE, notice) for notice in job.notices)
    for text in job.shares.describe(0 if job.over else LEAST_MISSED):
        yield AlertCode.SHARE, text
    if job.held_back:
        yield AlertCode.HELD_BACK, held_back_notice(job.held_back)
    if job.over:
        return
    for id, server in members.servers.items():
        if not server.view.trouble and (cause := server.unreadable.get(job.id)):
            yield AlertCode.UNREADABLE_JOB, f"Server {id} cannot read the job: {cause}."
    reaches = [
        server.reach[job.id] for server in members.servers.values() if job.id in server.reach
    ]
    if lacking := _names(reach.lacking for reach in reaches):
        text = (
            f"The job needs agents with {', '.join(map(repr, job.required_now))}, so it "
            f"leaves out {lacking}. Upgrade them; `fedbus devices --failing` lists them all."
        )
        nobody = not any(reach.eligible for reach in reaches)
        yield AlertCode.NOBODY_ABLE if nobody else AlertCode.LACKING_FEATURE, text
    yield from _skipped(job)
    yield from _holders_out(job, members)


def _of_daemons(committed: Record | None, members: Membership) -> Found:
    for id, server in members.servers.items():
        if server.view.trouble:
            yield AlertCode.SERVER_OUT, f"Server {id} is out: {server.view.trouble}."
        elif server.vote and server.vote.committed and not server.vote.committed.related(committed):
            text = (
                f"Server {id} is left out: its state folder holds another fleet's history. Give it "
                "an empty folder, or go on from the longer history with `fedbus recover`."
            )
            yield AlertCode.OTHER_FLEET, text
    for role, id in members.other_versions:
        text = (
            f"{role.capitalize()} {id} is left out: it runs another release of Fedbus. Install the "
            "same release on all servers and coordinators."
        )
        yield AlertCode.OTHER_VERSION, text


def _of_devices(members: Membership) -> Found:
    views = [server.view for server in members.servers.values()]
    if copied := _names(view.copied for view in views):
        text = (
            f"Several devices use the id {copied}, and push each other off the broker. Give each "
            "its own `--id`, or an empty state folder."
        )
        yield AlertCode.COPIED_ID, text
    if ahead := _names(view.ahead for view in views):
        text = (
            f"These devices are ahead of the fleet, with a model that it does not have: {ahead}. "
            "They keep it until a job's model is found no worse, or you `fedbus release` one."
        )
        yield AlertCode.AHEAD, text


def _names(lists: Iterable[Iterable[str]]) -> str:
    return ", ".join(sorted({id for ids in lists for id in ids})[:MOST_NAMED])


def _no_spare(committed: Record, present: Collection[VoterId], coordinators: int) -> Found:
    opening = "One more failure would stop the job"
    voters = [voter for voter in committed.voters if voter in present]
    if majority(committed.voters, voters) and not majority(committed.voters, voters[1:]):
        names = " or ".join(voter.name for voter in voters)
        yield AlertCode.NO_SPARE, f"{opening}: the loss of {names}. Start another server."
    if coordinators == 1:
        yield AlertCode.NO_SPARE, f"{opening}: the leader's. Start a standby coordinator."


def _holders_out(job: JobState, members: Membership) -> Found:
    absent = absent_holders(job.secure, members) if job.secure else []
    if len(absent) == HOLDERS - NEEDED:
        text = (
            "A key holder is away, and without a second one no round could be unmasked. "
            f"Start {absent[0]}."
        )
        yield AlertCode.HOLDER_OUT, text


def _skipped(job: JobState) -> Found:
    last = Summary.model_validate_json(job.line) if job.skips and job.line else None
    if last is None or not last.refused:
        return
    reasons = ", ".join(f"{count} {reason}" for reason, count in last.refused.items())
    if "device_at_two_sites" in last.refused:
        cure = "One id is in use at two sites. Give one of those devices another."
    elif "overflow" in last.refused:
        cure = "The model left its dtype's range. Submit it with a lower learning rate."
    elif "garbage" in last.refused:
        cure = "A device has sent garbage under its mask. The model is as it was."
    elif "secure_only" in last.refused:
        cure = "Those devices take part in secure jobs only. Submit the job with [secure]."
    elif "restored" in last.refused:
        cure = f"A secure job cannot go on from a backup, so `fedbus stop` it. {GO_ON}"
    elif not last.faults:
        cure = "If that goes on, the job pauses and says more."
    else:
        cure = f"Read the agent's log on {', '.join(list(last.faults)[:3])}."
    text = f"Round {last.round} was skipped, with updates refused: {reasons}. {cure}"
    yield AlertCode.SKIPPED, text
