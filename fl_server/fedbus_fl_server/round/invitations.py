"""What a server says to its devices in a round. Most get the same bytes, which are made once."""

from fedbus_core import limits
from fedbus_core.consensus.vote import NO_BALLOT, Ballot
from fedbus_core.job_state import JobState
from fedbus_core.protocol.control import EVERYONE, OpenRound
from fedbus_core.protocol.device import Invite, Receipt
from fedbus_core.protocol.topics import Peer
from fedbus_fl_server.devices.roster import Device
from fedbus_fl_server.round.updates import Intake
from fedbus_fl_server.station import Station

ADVANCE_CREDIT = 16 * limits.MIB  # for updates that travel inside their announcements


class Invitations:
    def __init__(self, station: Station, job: JobState, intake: Intake) -> None:
        self.credited: set[str] = set()
        self._station, self._job, self._intake = station, job, intake
        self._number = job.round + 1
        self._ballot = NO_BALLOT
        self._payloads: dict[object, bytes] = {}

    def begin_attempt(self, ballot: Ballot) -> None:
        self._ballot = ballot
        self._payloads.clear()

    def oldest(self, device: Device) -> int:
        """The first round whose update may still count for this device."""
        staleness = self._job.settings.max_staleness
        oldest = self._number - self._job.skips - staleness
        if not staleness:
            return oldest
        return max(oldest, self._station.roster.eligibility.ledger.last_round(device.key) + 1)

    def invite(self, id: str, device: Device, opening: OpenRound) -> None:
        job, size, chunk = self._job, self._intake.codec.largest, self._station.uplink.chunk
        room = min(chunk, device.window.size, ADVANCE_CREDIT - size * len(self.credited))
        if self._intake.has_limits and size <= room:
            self.credited.add(id)
        credit, oldest = size if id in self.credited else 0, self.oldest(device)
        key = credit, chunk, oldest, device.sketch
        if key not in self._payloads:
            self._payloads[key] = Invite(
                job=job.id,
                round=self._number,
                ballot=self._ballot,
                duty=opening.duty,
                brief=job.brief,
                weights=job.weights,
                sketch=self._station.sketches.offer(device.sketch),
                upload=size if opening.duty == "train" else 0,
                chunk=chunk,
                credit=credit,
                everyone=opening.cutoff == EVERYONE,
                oldest=oldest if oldest < self._number else None,
            ).encode()
        self._send(id, key)

    def receipt(self, id: str, refused: str | None) -> None:
        if refused not in self._payloads:
            self._payloads[refused] = Receipt(
                job=self._job.id, round=self._number, ballot=self._ballot, refused=refused
            ).encode()
        self._send(id, refused)

    def _send(self, id: str, key: object) -> None:
        role = self._station.role
        role.publish(role.inbox(Peer("device", id)), self._payloads[key])
