"""All that devices say to a server, routed to the roster, the open round and the library."""

from fedbus_core.protocol.device import (
    Announcement,
    Decline,
    Receipt,
    Request,
    RoundMessage,
    Status,
)
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Chunk, Pull
from fedbus_fl_server.checkpoints.replica import Replica
from fedbus_fl_server.devices.releases import Releases
from fedbus_fl_server.round.round import Round
from fedbus_fl_server.station import Station


class Reception:
    def __init__(self, station: Station, replica: Replica, releases: Releases) -> None:
        self.round: Round | None = None
        self._role, self._roster, self._library = station.role, station.roster, station.library
        self._replica, self._releases = replica, releases
        self._late_seconds = 0.0

    def open(self, round: Round) -> None:
        self.round = round
        round.note_seconds(self._late_seconds)
        self._late_seconds = 0.0

    def round_of(self, message: RoundMessage) -> Round | None:
        round = self.round
        current = round and (message.round, message.job) == (round.number, round.job.id)
        return round if current else None

    def count_bytes(self, size: int) -> None:
        if self.round:
            self.round.intake.tally.bytes_up += size

    def on_status(self, id: str, status: Status) -> None:
        if status.online:
            fresh = self._roster.on_hello(id, status)
            self._releases.on_hello(id, fresh)
            if fresh and self.round:
                self.round.on_reconnect(id)
        elif self._roster.on_goodbye(id, status) and self.round:
            self.round.on_goodbye(id, bool(status.clean))

    def on_request(self, sender: Peer, request: Request) -> None:
        device, round = self._roster.hear(sender.id), self.round_of(request)
        if round is None:
            self._turn_away(sender, request, "closed")
        elif device and round.on_request(sender.id, device):
            for pull in request.pulls:
                round.on_pull(sender.id, pull)
                if not (request.shared and round.broadcast.join(sender.id, pull)):
                    self._serve(sender, pull)

    def on_decline(self, sender: Peer, decline: Decline) -> None:
        self._roster.hear(sender.id)
        if round := self.round_of(decline):
            round.admission.pass_over(sender.id)

    def on_announcement(self, sender: Peer, announcement: Announcement) -> None:
        device, round = self._roster.hear(sender.id), self.round_of(announcement)
        if device is None:
            return
        if announcement.update:
            device.waiting = announcement.trained
        if round:
            round.note_seconds(announcement.seconds)  # before it can seal
            round.on_announcement(sender.id, device, announcement)
        else:
            self._turn_away(sender, announcement, "late")
        # Its time counts toward the next timer, also if it is late or was made for another server.
        seconds = announcement.seconds
        if not round or round.sealed:
            seconds = max(seconds, device.report(announcement.round, self._role.now))
        if self.round and not self.round.sealed:
            self.round.note_seconds(seconds)
        else:
            self._late_seconds = max(self._late_seconds, seconds)

    def on_pull(self, sender: Peer, pull: Pull) -> None:
        if self.round:
            self.round.on_pull(sender.id, pull)
        self._serve(sender, pull)

    def on_chunk(self, sender: Peer, chunk: Chunk) -> None:
        if self.round:
            self.round.intake.uploads.on_chunk(sender.id, chunk)

    def _serve(self, device: Peer, pull: Pull) -> None:
        if not (self.round and self.round.broadcast.extend(device.id, pull)):
            self._library.serve_device(device, pull)

    def _turn_away(self, device: Peer, message: RoundMessage, reason: str) -> None:
        """Only if the round is known to be over: a new attempt may still want its update."""
        vote, job = self._replica.vote, self._replica.job
        if vote and job and (job.id != message.job or job.round >= message.round or job.over):
            ballot = vote.promised
            receipt = Receipt(job=message.job, round=message.round, ballot=ballot, refused=reason)
            self._role.tell(device, receipt)
