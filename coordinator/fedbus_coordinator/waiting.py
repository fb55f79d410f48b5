"""What status tells the operator: why the fleet waits, what threatens it, and the cure."""

from collections.abc import Collection, Iterator, Mapping

from fedbus_coordinator.consensus.quorum import majority
from fedbus_core.consensus.record import Record
from fedbus_core.consensus.vote import voter_name
from fedbus_core.job_state import JobState
from fedbus_core.protocol.control import Report, Summary

RECOVER = "If they are gone for good, `fedbus recover` goes on from what is left"


def no_server(servers: Mapping[str, Report]) -> str:
    if servers:
        return "a server that can work: see the warnings"
    return "a server. Start one with `fedbus server`"


def no_round(job: JobState | None) -> str | None:
    if job is None:
        return "a job. Start one with `fedbus submit JOB.toml`"
    return "`fedbus resume`" if job.phase == "paused" else None


def few_devices(job: JobState, online: int, eligible: int, needed: int) -> str:
    settings = job.settings
    if job.budget:
        cure = "end the job with `fedbus stop`, and `fedbus release` its model"
    elif job.measures and settings.devices == settings.min_updates == "auto":
        cure = "go on with those that are there: `fedbus resume`"
    else:
        cure = (
            "`fedbus stop` the job, and submit it with a lower round.min_devices or "
            "round.min_updates"
        )
    if eligible == online:
        return f"devices: {online} online, {needed} needed. Start more agents, or {cure}"
    lacking = "privacy budget left" if job.budget else "the job's tags (`fedbus agent --tag`)"
    return (
        f"devices: {eligible} of the {online} online have {lacking}, {needed} needed. "
        f"Start more agents, or {cure}"
    )


def no_quorum(voters: Collection[str], present: Collection[str]) -> str:
    here = {voter_name(voter) for voter in present}
    missing = [
        voter_name(voter) + (" with its old state folder" if voter_name(voter) in here else "")
        for voter in voters
        if voter not in present
    ]
    more = len(voters) // 2 + 1 - (len(voters) - len(missing))
    return f"a quorum: start {more} of {', '.join(missing)}. {RECOVER}"


def no_checkpoint(record: Record) -> str:
    servers = ", ".join(voter_name(v) for v in record.voters if v.startswith("server:"))
    return f"a whole copy of the newest checkpoint, which was on {servers}. {RECOVER}"


def warnings(
    committed: Record | None,
    servers: Mapping[str, Report],
    present: Collection[str],
    coordinators: int,
) -> Iterator[str]:
    for id, server in servers.items():
        if server.view.trouble:
            yield f"Server {id} is out: {server.view.trouble}."
        elif server.vote and server.vote.committed and not server.vote.committed.related(committed):
            yield (
                f"Server {id} is left out: its state folder holds another fleet's history. Give it "
                "an empty folder, or go on from the longer history with `fedbus recover`."
            )
    if copied := sorted({id for server in servers.values() for id in server.view.copied}):
        yield (
            f"Several devices use the id {', '.join(copied[:10])}, and push each other off the "
            "broker. Give each its own `--id`, or an empty state folder."
        )
    job = committed.job if committed else None
    if job and job.notice:
        yield job.notice
    if committed is None or job is None or job.over:
        return
    voters = [voter for voter in committed.voters if voter in present]
    if majority(committed.voters, voters) and not majority(committed.voters, voters[1:]):
        names = " or ".join(map(voter_name, voters))
        yield f"One more failure would stop the job: the loss of {names}. Start another server."
    if coordinators == 1:
        yield "One more failure would stop the job: the leader's. Start a standby coordinator."
    if job.measures and job.measures.skips and job.line:
        last = Summary.model_validate_json(job.line)
        if last.refused:
            reasons = ", ".join(f"{count} {reason}" for reason, count in last.refused.items())
            if "device_at_two_sites" in last.refused:
                cure = "One id is in use at two sites. Give one of those devices another."
            elif "overflow" in last.refused:
                cure = "The model left its dtype's range. Submit it with a lower learning rate."
            else:
                cure = f"Read the agent's log on {', '.join(list(last.faults)[:3])}."
            yield f"Round {last.round} was skipped, with updates refused: {reasons}. {cure}"
