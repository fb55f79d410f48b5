"""One term of leadership: what the fleet does next, from one committed record to the following."""

from collections.abc import Callable

from fedbus_coordinator import waiting
from fedbus_coordinator.archiving import archiving
from fedbus_coordinator.auditing import filing, with_act
from fedbus_coordinator.consensus import quorum
from fedbus_coordinator.consensus.proposer import NoQuorum, Proposer, Repropose, Undecided
from fedbus_coordinator.consensus.recovery import recovered
from fedbus_coordinator.consensus.witness import Witness
from fedbus_coordinator.holders import present_holders
from fedbus_coordinator.membership import Membership
from fedbus_coordinator.pending_command import PendingCommand
from fedbus_coordinator.repeating import due_job, with_next_run
from fedbus_coordinator.round.round import Round
from fedbus_coordinator.round.triggers import broadcast_second_trigger
from fedbus_coordinator.schedule import Schedule, able_servers
from fedbus_core.consensus.record import Record, Voters
from fedbus_core.consensus.vote import Ballot, Vote
from fedbus_core.job_state import JobState
from fedbus_core.machine.role import Role
from fedbus_core.protocol.control import Report, Step
from fedbus_core.protocol.operator import Command, Refusal
from fedbus_core.protocol.reasons import Waiting
from fedbus_core.protocol.topics import Peer

GATHER_SECONDS = 2.0  # after connecting, for all servers to be heard and not only a quorum

Servers = dict[str, Report]


class Leader:
    """Takes one step at a time: a command, a round or its unmasking, or a change of the record.

    Each step ends in a commit. Whatever upsets a step begins a new attempt, under a new ballot.
    """

    def __init__(
        self,
        role: Role,
        proposer: Proposer,
        members: Membership,
        witness: Witness | None,
        host: str | None,
        clock: Callable[[], float],
    ) -> None:
        self.settled = False  # a quorum has confirmed the committed record, in this attempt
        self.step: Step | None = None
        self.round: Round | None = None
        self.waiting: Waiting | None = None
        self.proposer = proposer
        self.schedule = Schedule(role, members)
        self._role, self._members, self._witness, self._host = role, members, witness, host
        self._clock = clock
        self._command = PendingCommand(role, members, clock)
        self._state_changed = True

    @property
    def ballot(self) -> Ballot:
        return self.proposer.ballot

    @property
    def committed(self) -> Record | None:
        return self.proposer.committed

    @property
    def job(self) -> JobState | None:
        return self.committed.job if self.committed else None

    @property
    def _in_a_round(self) -> bool:
        return bool(self.round or (self.step and self.step.holders is not None))

    @property
    def other_reasons(self) -> dict[str, Waiting]:
        """By job, for those whose turn it is not."""
        others, reasons = self.committed.others if self.committed else (), self.schedule.reasons
        return {job.id: reasons[job.id] for job in others if job.id in reasons and not job.over}

    def take_change(self) -> bool:
        """Whether servers must hear the state now, since this was last asked."""
        changed, self._state_changed = self._state_changed, False
        return changed

    def votes(self) -> list[Vote]:
        """Of all live voters."""
        reports = [*self._members.servers.values(), *self._members.coordinators.values()]
        votes = [report.vote for report in reports if not report.view.trouble]
        return [vote for vote in (*votes, self._witness and self._witness.vote) if vote]

    def learn(self, record: Record) -> None:
        """Someone holds this record as committed."""
        if self.proposer.learn(record):
            self._state_changed = True
            if self.settled or self.step:
                self._new_attempt("a newer checkpoint turned up")

    def on_command(self, operator: Peer, command: Command) -> None:
        if self.committed and self.committed.command == command.id:
            self._state_changed = True  # the operator has missed the state that says so
        elif command.verb == "recover":
            self._recover(operator, command)
        elif self._command.take(operator, command) and self._in_a_round:
            if self._command.proposal(self.committed, (), 0):
                self._new_attempt(f"the operator's {command.verb}")

    def advance(self) -> None:
        servers = self._own_servers()
        self.schedule.count(servers)
        if reason := self._reason_to_abandon(servers):
            self._new_attempt(reason)
        self.waiting = self._finish_step(self.step) if self.step else None
        if not self.step:
            self.waiting = self._begin_step(servers)

    def _own_servers(self) -> Servers:
        """The working ones, without any that holds another fleet's history."""
        return {
            id: report
            for id, report in self._members.working().items()
            if report.vote
            and (not report.vote.committed or report.vote.committed.related(self.committed))
        }

    def _voters(self, servers: Servers) -> Voters:
        own = self._witness.vote if self._witness else None
        ids = [report.vote.voter for report in servers.values() if report.vote]
        return quorum.choose_voters(ids, own.voter if own else None)

    def _stamp(self) -> int:
        """For a release that is made now. It passes those on devices, whatever the clock says."""
        held = (server.newest_stamp + 1 for server in self._members.servers.values())
        return max([int(self._clock() * 1000), *held])

    def _new_attempt(self, reason: str) -> None:
        self.proposer.next_attempt()
        self.settled, self.step, self.round = False, None, None
        self._state_changed = True
        self._role.log.info("new attempt", attempt=self.ballot.attempt, reason=reason)

    def _reason_to_abandon(self, servers: Servers) -> str | None:
        """Why the open step cannot be finished, if it cannot."""
        abandoned, step, job = self._command.abandoned(), self.step, self.job
        if step is None:
            return None
        if abandoned and step.operator:
            return "the operator left"
        for id, member in step.servers.items():
            if id not in servers or servers[id].member != member:
                return f"server {id} is out"
            if self._in_a_round and job and job.id in servers[id].unreadable:
                return f"server {id} cannot read the job"
        # Only the primary can store a submitted job at first, so no other voter holds this one.
        if step.proposal and step.operator and (submitted := step.proposal.new_job(self.committed)):
            if cause := servers[step.primary].unreadable.get(submitted.id):
                self._command.refuse(
                    f"Server {step.primary} cannot read the job: {cause}. Submit it with the "
                    "release of Fedbus that the servers run."
                )
                return "the submitted job cannot be read"
        return None

    def _begin_attempt(self, servers: Servers) -> Waiting | None:
        """Settle which record is the newest, or propose again one that may be."""
        votes, committed = self.votes(), self.committed
        present = self.proposer.present(votes)
        if any(report.vote and report.vote.voter not in present for report in servers.values()):
            return waiting.SERVERS_TO_ANSWER
        beginning = self.proposer.begin(votes)
        if isinstance(beginning, NoQuorum):
            return waiting.no_quorum(beginning, committed)
        absent = [v for v in committed.voters if v not in present] if committed else []
        unheard = [v for v in absent if v.is_server and v.id not in self._members.dead]
        if unheard and self._members.clock < GATHER_SECONDS:
            return waiting.SERVERS_TO_CONNECT
        proposal = beginning.proposal if isinstance(beginning, Repropose) else None
        for record in (committed, proposal):
            if record and not self._members.holds(record):
                return waiting.no_checkpoint(record)
        if proposal:
            self._open(servers, proposal)
        else:
            self.settled = self._state_changed = True
        return None

    def _begin_step(self, servers: Servers) -> Waiting | None:
        """Begin the next step, or say what it waits for."""
        if not servers:
            return waiting.NO_WORKING_SERVER if self._members.servers else waiting.NO_SERVER
        if not self.settled and ((reason := self._begin_attempt(servers)) or self.step):
            return reason
        # A server that has only just been heard joins a later step.
        servers = {id: r for id, r in servers.items() if r.vote and r.vote.promised == self.ballot}
        if not servers:
            return waiting.SERVERS_TO_ANSWER
        committed, voters = self.committed, self._voters(servers)
        if proposal := self._command.proposal(committed, voters, self._stamp()):
            self._open(servers, proposal, self._command.operator)
            return None
        if committed is None:
            return waiting.NO_JOB
        id = self._role.nonce()
        if archived := archiving(committed, id, voters) or filing(committed, id, voters):
            self._open(servers, archived[0], archived=archived[1])
            return None
        if due := due_job(committed, now := self._clock()):
            self._open(servers, with_next_run(committed, due, id, voters, now))
            return None
        reason = self._begin_turn(committed, servers)
        if self.settled and not self.step and voters != committed.voters:
            self._open(servers, committed.child(self._role.nonce(), voters))
        return reason

    def _begin_turn(self, committed: Record, servers: Servers) -> Waiting | None:
        job = self.schedule.choose(committed, servers)
        if job is None:
            return waiting.NO_JOB
        reason = self.schedule.reasons.get(job.id)
        if job is not committed.job:
            others = [other for other in committed.jobs if other is not job]
            child = committed.child(self._role.nonce(), self._voters(servers))
            self._open(servers, child.with_jobs([job, *others]))
        elif job.active and not reason and not self._a_voter_leaves():
            if waiting.SERVERS_TO_ANSWER in self.schedule.reasons.values():
                return waiting.SERVERS_TO_ANSWER
            return self._begin_round(job, able_servers(job, servers))
        return reason

    def _begin_round(self, job: JobState, servers: Servers) -> Waiting | None:
        if job.secure and job.masked:
            holders = present_holders(job.secure, self._members)
            self.step = self._open(servers).model_copy(update={"holders": holders})
            self.schedule.note_step()
            return None
        # A ballot and a number name one round of a job. A closing step uses up no number, and nor
        # does a secure round that is run again on other terms.
        if self.schedule.has_used(self.ballot, job):
            self._new_attempt("the round takes another step")
            return waiting.SERVERS_TO_ANSWER
        primary, connected = self._open(servers).primary, self.schedule.connected(job)
        self.round = Round(self._role, self.ballot, job, primary, connected, self._stamp())
        self.schedule.note_opening(self.ballot, job)
        return None

    def _a_voter_leaves(self) -> bool:
        """It waits to be taken off the voters, which is quicker without a round."""
        voters = self.committed.voters if self.committed else ()
        return any(
            server.leaving and server.vote and server.vote.voter in voters
            for server in self._members.servers.values()
        )

    def _open(
        self,
        servers: Servers,
        proposal: Record | None = None,
        operator: str | None = None,
        archived: str | None = None,
    ) -> Step:
        self.step = Step(
            servers={id: report.member for id, report in servers.items()},
            primary=self._host if self._host in servers else next(iter(servers)),
            voters=self._voters(servers),
            proposal=proposal,
            operator=operator,
            archived=archived,
        )
        self._state_changed = True
        return self.step

    def _finish_step(self, step: Step) -> Waiting | None:
        """Commit the step's record, or say what it waits for."""
        reports = [self._members.servers[id] for id in step.servers]
        if self.committed and not self._members.holds(self.committed):
            if all(report.vote and report.vote.promised == self.ballot for report in reports):
                self._new_attempt("no server holds the checkpoint")
            return None
        if self.round:
            self._state_changed |= self.round.advance([report.counts for report in reports])
        votes = self.votes()
        proposal = step.proposal or self.proposer.proposed(votes)
        if proposal is None:
            return None if step.holders is None else self._follow_holders(step)
        decision = self.proposer.decide(proposal, votes, len(step.servers))
        if isinstance(decision, Undecided):
            operator, witness = (
                None if decision.stored else step.operator,
                decision.witness_may_vote,
            )
            self._state_changed |= (operator, witness) != (step.operator, step.witness)
            changes = {"proposal": proposal, "witness": witness, "operator": operator}
            self.step = step.model_copy(update=changes)
            lack = decision.no_quorum
            return waiting.no_quorum(lack, self.committed) if lack else None
        if self._is_paced(proposal):
            return waiting.PACING
        self._commit(proposal)
        return None

    def _is_paced(self, proposal: Record) -> bool:
        """A job that is alone ends its round late. Beside others, it opens the next one late."""
        job, before = proposal.job, self.job
        if not (self._in_a_round and job and before and job.round > before.round):
            return False
        alone = not any(other.active for other in proposal.others)
        return alone and job.phase == "running" and self.schedule.is_early(job)

    def _follow_holders(self, step: Step) -> Waiting | None:
        """Tell the primary which key holders it can count on."""
        assert self.job and self.job.secure
        if (holders := present_holders(self.job.secure, self._members)) != step.holders:
            self.step, self._state_changed = step.model_copy(update={"holders": holders}), True
        if reason := self.schedule.waiting_for_holders(self.job):
            self._new_attempt("too few key holders are left")  # so that other jobs get their turns
        return reason

    def _commit(self, record: Record) -> None:
        broadcast_second_trigger(self._role, self.ballot, self.committed, record)
        if self._in_a_round and record.job:
            self.schedule.note_commit(record.job)
        self.proposer.learn(record)
        self.step = self.round = None
        self.settled = self._state_changed = True

    def _recover(self, operator: Peer, command: Command) -> None:
        servers = self._members.working()
        stuck = self.waiting is not None and self.waiting.needs_recovery
        two_fleets = len(servers) > len(self._own_servers())
        if not servers or not (stuck or two_fleets):
            what = self.waiting.text if self.waiting else "nothing"
            reason = f"There is nothing to recover from. Waiting for: {what}."
            self._role.tell(operator, Refusal(command=command.id, reason=reason))
            return
        id, voters = self._role.nonce(), self._voters(servers)
        record = recovered(self.committed, servers.values(), id, voters, command.id)
        self.proposer.learn(with_act(record, None, command, operator.id, self._clock()))
        self._new_attempt("recovery")
