"""One term of leadership: attempts, and in them steps from one committed record to the next."""

import math

from fedbus_coordinator import commands
from fedbus_coordinator.consensus import quorum
from fedbus_coordinator.consensus.witness import Witness
from fedbus_coordinator.membership import Membership
from fedbus_coordinator.pending_command import PendingCommand
from fedbus_coordinator.round.readiness import Readiness
from fedbus_coordinator.round.round import Round, broadcast_second_trigger
from fedbus_coordinator.waiting import RECOVER, no_checkpoint, no_quorum, no_round, no_server
from fedbus_core.consensus.record import Record
from fedbus_core.consensus.vote import Ballot, Vote
from fedbus_core.machine.role import Role
from fedbus_core.protocol.control import PACING, Report, Step
from fedbus_core.protocol.operator import Command
from fedbus_core.protocol.topics import Peer

GATHER_SECONDS = 2.0  # after connecting, for all servers to be heard and not only a quorum


class Leader:
    def __init__(
        self,
        role: Role,
        ballot: Ballot,
        committed: Record | None,
        members: Membership,
        witness: Witness | None,
        host: str | None,
    ) -> None:
        self.ballot = ballot
        self.committed = committed
        self.settled = False
        self.step: Step | None = None
        self.round: Round | None = None
        self.waiting: str | None = None
        self.news = True  # the state must go out now
        self.readiness = Readiness(role)
        self._role, self._members, self._witness, self._host = role, members, witness, host
        self._orders = PendingCommand(role, members)
        self._opened = self._ended = -math.inf  # the last round of this term

    def learn(self, record: Record | None) -> None:
        """Someone holds this record as committed."""
        if record and record.supersedes(self.committed):
            self.committed, self.news = record, True
            if self.settled or self.step:
                self._new_attempt("a newer checkpoint turned up")

    def on_command(self, operator: Peer, command: Command) -> None:
        if self.committed and self.committed.command == command.id:
            self.news = True
        elif command.verb == "recover":
            self._recover(operator, command)
        elif self._orders.take(operator, command) and self.round:
            if self._orders.proposal(self.committed, ()):
                self._new_attempt(f"the operator's {command.verb}")

    def advance(self) -> None:
        servers = self._fit_servers()
        self.readiness.count(servers.values())
        if self._orders.abandoned() and self.step and self.step.operator:
            self._new_attempt("the operator left")
        if self.step:
            for id, member in self.step.servers.items():
                if id not in servers or servers[id].member != member:
                    self._new_attempt(f"server {id} is out")
                    break
        self.waiting = self._finish_step(self.step) if self.step else None
        if not self.step:
            self.waiting = self._begin_step(servers)

    def votes(self) -> list[Vote]:
        """Of all live voters that have promised this ballot."""
        reports = [*self._members.servers.values(), *self._members.coordinators.values()]
        votes = [report.vote for report in reports if not report.view.trouble]
        votes.append(self._witness.vote if self._witness else None)
        return [vote for vote in votes if vote and vote.promised == self.ballot]

    def _fit_servers(self) -> dict[str, Report]:
        return {
            id: report
            for id, report in sorted(self._members.servers.items())
            if report.vote
            and not (report.leaving or report.view.trouble)
            and (not report.vote.committed or report.vote.committed.related(self.committed))
        }

    def _new_attempt(self, reason: str) -> None:
        self.ballot = self.ballot._replace(attempt=self.ballot.attempt + 1)
        self.settled, self.step, self.round = False, None, None
        self.news = True
        self._role.log.info("new attempt", attempt=self.ballot.attempt, reason=reason)

    def _held(self, record: Record) -> bool:
        return any(record.id in server.holds for server in self._members.servers.values())

    def _voters(self, servers: dict[str, Report]) -> tuple[str, ...]:
        own = self._witness.vote if self._witness else None
        ids = [report.vote.voter for report in servers.values() if report.vote]
        return quorum.choose_voters(ids, own.voter if own else None)

    def _settle(self, servers: dict[str, Report], votes: list[Vote]) -> str | None:
        """Begin the attempt, or say what is lacking."""
        present, committed = {vote.voter for vote in votes}, self.committed
        if any(report.vote and report.vote.voter not in present for report in servers.values()):
            return "the servers to answer"
        if committed and not quorum.may_lead(committed, votes):
            return no_quorum(committed.voters, present)
        absent = [v.split(":") for v in committed.voters if v not in present] if committed else []
        unheard = [
            id for role, id, _ in absent if role == "server" and id not in self._members.struck
        ]
        if unheard and self._members.clock < GATHER_SECONDS:
            return "the other servers to connect"
        proposal = quorum.unfinished(committed, votes)
        for record in (committed, proposal):
            if record and not self._held(record):
                return no_checkpoint(record)
        if proposal:
            self._open(servers, proposal=proposal)
        else:
            self.settled = self.news = True
        return None

    def _begin_step(self, servers: dict[str, Report]) -> str | None:
        """Begin the next step, or say what it waits for."""
        if not servers:
            return no_server(self._members.servers)
        votes = self.votes()
        if not self.settled and ((waiting := self._settle(servers, votes)) or self.step):
            return waiting
        # A server that has only just been heard joins a later step.
        servers = {id: r for id, r in servers.items() if r.vote and r.vote.promised == self.ballot}
        if not servers:
            return "the servers to answer"
        committed, voters = self.committed, self._voters(servers)
        job = committed.job if committed else None
        if (order := self._orders.next) and (proposal := self._orders.proposal(committed, voters)):
            self._open(servers, proposal=proposal, operator=order.operator.id)
            return None
        waiting = no_round(job)
        if committed is None:
            return waiting
        if job and job.active and not self._anyone_leaves(committed):
            waiting = self.readiness.waiting_for(job, servers.values(), self._ended)
            if waiting is None:
                step = self._open(servers)
                connected = self.readiness.connected
                self.round = Round(self._role, self.ballot, job, step.primary, connected)
                self._opened = self._role.now
                return None
        if voters != committed.voters:
            self._open(servers, proposal=committed.child(self._role.nonce(), voters))
        return waiting

    def _anyone_leaves(self, committed: Record) -> bool:
        servers = self._members.servers.values()
        return any(s.leaving and s.vote and s.vote.voter in committed.voters for s in servers)

    def _open(
        self,
        servers: dict[str, Report],
        proposal: Record | None = None,
        operator: str | None = None,
    ) -> Step:
        self.step = Step(
            servers={id: report.member for id, report in servers.items()},
            primary=self._host if self._host in servers else next(iter(servers)),
            voters=self._voters(servers),
            proposal=proposal,
            operator=operator,
        )
        self.news = True
        return self.step

    def _finish_step(self, step: Step) -> str | None:
        """Commit the step's record, or say what it waits for."""
        reports = [self._members.servers[id] for id in step.servers]
        if self.committed and not self._held(self.committed):
            if all(report.vote and report.vote.promised == self.ballot for report in reports):
                self._new_attempt("no server holds the checkpoint")
            return None
        if self.round:
            key = (self.ballot, self.round.number)
            heard = [p for r in reports if (p := r.progress) and (p.ballot, p.round) == key]
            self.news |= self.round.advance(heard, len(heard) == len(reports))
        votes = self.votes()
        proposal = step.proposal or quorum.unfinished(
            self.committed, [vote for vote in votes if vote.accepted == self.ballot]
        )
        if proposal is None:
            return None
        holders = quorum.holders(self.ballot, proposal, votes)
        stored = quorum.on_enough_disks(holders, len(step.servers))
        if not (stored and quorum.agreed(self.committed, proposal, holders)):
            operator = None if holders else step.operator
            self.news |= stored != step.witness or operator != step.operator
            changes = {"proposal": proposal, "witness": stored, "operator": operator}
            self.step = step.model_copy(update=changes)
            present = {vote.voter for vote in votes}
            for record in (self.committed, proposal):
                if record and not quorum.majority(record.voters, present):
                    return no_quorum(record.voters, present)
            return None
        job = proposal.job
        paced = self.round and job and job.phase == "running"
        if job and paced and not self._role.due(self._opened + job.settings.min_seconds):
            return PACING
        self._commit(proposal)
        return None

    def _commit(self, record: Record) -> None:
        broadcast_second_trigger(self._role, self.ballot, self.committed, record)
        if self.round:
            self._ended = self._role.now
        self.committed, self.step, self.round = record, None, None
        self.settled = self.news = True

    def _recover(self, operator: Peer, command: Command) -> None:
        servers = {
            id: report
            for id, report in self._members.servers.items()
            if report.vote and not (report.leaving or report.view.trouble)
        }
        stuck = self.waiting is not None and RECOVER in self.waiting
        foreign = len(servers) > len(self._fit_servers())
        if not servers or not (stuck or foreign):
            reason = f"There is nothing to recover from. Waiting for: {self.waiting or 'nothing'}."
            self._orders.refuse(operator, command, reason)
            return
        known = [self.committed] if self.committed else []
        intact = [record for r in servers.values() for record in self._whole(r)]
        id, voters = self._role.nonce(), self._voters(servers)
        self.committed = commands.recovered(command, intact, known, id, voters)
        self._new_attempt("recovery")

    def _whole(self, server: Report) -> list[Record]:
        assert server.vote
        if server.intact:
            return [server.intact]
        records = (server.vote.committed or self.committed, server.vote.proposal)
        return [record for record in records if record and record.id in server.holds]
