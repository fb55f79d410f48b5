"""Ways to break the product on purpose, to show that the simulator notices."""

from dataclasses import replace

from fedbus_coordinator.consensus import quorum
from fedbus_coordinator.coordinator import Coordinator
from fedbus_core import release
from fedbus_core.consensus.vote import Ballot
from fedbus_core.protocol.secure import StreamSum
from fedbus_core.protocol.topics import Peer
from fedbus_core.secure.crypto import sha256
from fedbus_core.secure.key_holder import KeyHolder, sum_streams
from fedbus_edge_client.personal import choice
from fedbus_edge_client.round.masking import Masker
from fedbus_fl_server.aggregation.round_stats import RoundStats
from fedbus_fl_server.kinds.gate import Gate
from fedbus_fl_server.round.patience import Patience
from fedbus_fl_server.round.queue import InvitationQueue
from fedbus_fl_server.round.round import Round
from fedbus_fl_server.secure.repeats import Repeats


def fencing(patch):
    """Voters follow whichever leader spoke last, and a leader never learns that it is deposed."""
    see = Coordinator._see

    def other_term(a, b):
        return not a.same_term(b)

    patch(Ballot, "__lt__", lambda a, b: a.same_term(b) and a.attempt < b.attempt)
    patch(Ballot, "__gt__", lambda a, b: other_term(a, b) or a.attempt > b.attempt)
    patch(Coordinator, "_see", lambda self, *seen: None if self.leader else see(self, *seen))


def majority(patch):
    """One voter is a quorum."""
    patch(quorum, "majority", lambda voters, present: any(v in present for v in voters))


def once_only(patch):
    """A server keeps its sum even when its devices have moved to another."""
    patch(Round, "stays_home", lambda self, servers: True)
    patch(RoundStats, "counts_twice", lambda self: False)


def adoption(patch):
    """A new leader ignores the proposals of earlier ballots."""
    unfinished = quorum.unfinished

    def own_only(committed, votes):
        return unfinished(committed, [vote for vote in votes if vote.accepted == vote.promised])

    patch(quorum, "unfinished", own_only)


def highest_proposal(patch):
    """A new leader proposes again the proposal of the lowest ballot."""
    unfinished = quorum.unfinished

    def lowest(committed, votes):
        holders = [vote for vote in votes if unfinished(committed, [vote])]
        return min(holders, key=lambda vote: vote.accepted).proposal if holders else None

    patch(quorum, "unfinished", lowest)


def new_voters(patch):
    """The old voters commit a record, whether or not the new ones have stored it."""
    agreed = quorum.agreed
    patch(quorum, "agreed", lambda old, new, holders: agreed(old, old or new, holders))


def old_voters(patch):
    """The new voters commit a record, whether or not the old ones have stored it."""
    agreed = quorum.agreed
    patch(quorum, "agreed", lambda old, new, holders: agreed(None, new, holders))


def gate(patch):
    """Every final model is released."""
    patch(Gate, "decide", lambda self: release.Grounds(basis="no_worse"))


def audiences(patch):
    """A release to a tag or a share hides all earlier ones."""
    patch(release.Candidate, "covers", lambda self, other: True)


def personal_choice(patch):
    """Every device keeps its fine-tuned copy."""
    patch(choice, "is_better", lambda *scores: True)


def patience(patch):
    """No round waits past its timer for a slow device."""
    patch(Patience, "wait", 0.0)


def naming(patch):
    """A device that is offline misses its turn unnoticed."""
    patch(InvitationQueue, "left_out", lambda self, cutoff: {})


def commit_first(patch):
    """A key holder gives its sums as soon as a set of devices is proposed."""
    follow = KeyHolder.follow

    def eagerly(self, state):
        proposal = state.step and state.step.proposal
        duty = proposal and self._duty_in(state.model_copy(update={"committed": proposal}))
        if duty and (data := self._stored().get(duty.devices.digest)):
            for stream in {0, 1, 2} - {duty.number}:
                total, sums = sum_streams(self._key, duty, [stream], data)
                fields = {"streams": [stream], "total": total, "data": bytes(sums)}
                self._role.tell(
                    Peer("server", "s0"), StreamSum(devices=duty.devices.digest, **fields)
                )
        follow(self, state)

    patch(KeyHolder, "follow", eagerly)


def holder_notes(patch):
    """A key holder forgets that it has noted another set for this sum."""
    patch(KeyHolder, "_may_note", lambda self, duty: True)


def resent_update(patch):
    """A device sends its update again after the round was unmasked."""
    run = Masker.run

    def again(self, kind, input):
        if self._plain and self._plain.invite.duty == input.invite.duty:
            self._plain = replace(self._plain, invite=input.invite, model=sha256(input.model))
        return run(self, kind, input)

    patch(Masker, "run", again)


def repeats(patch):
    """A value is summed again over whichever devices are there."""
    patch(Repeats, "too_near", lambda self, without=(): set())
