"""A daemon as a key holder. Two sums over different sets would give away their difference, so:

- It helps only with a set of devices that the fleet has committed.
- It notes that set on its disk first, and notes one set for each of a job's sums.
- It answers only once another holder has noted the set too.
- It sums a part only over `min_devices` or more, and leaves none of the set's devices out.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from fedbus_core.blob import Blob, Buffer
from fedbus_core.limits import MOST_NAMED
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.role import Role
from fedbus_core.machine.stored import Damaged, frame, unframe
from fedbus_core.protocol.control import State
from fedbus_core.protocol.secure import Noted, StreamSum, Unmask
from fedbus_core.protocol.topics import Peer
from fedbus_core.secure import crypto
from fedbus_core.secure.holders import NEEDED, Holder, Vouch, VouchedHolder
from fedbus_core.transfer.fetcher import Fetcher

FILE = "holder"  # the key and the notes together, so that the notes are never lost alone
LANE = "holder"
JOBS_KEPT = 256
RETRY_SECONDS = 5.0

Notes = dict[str, tuple[int, str]]  # by job: its last sum, and the digest of that sum's set


class Duty(NamedTuple):
    """A committed set of devices, of a job in which this daemon is the holder of this number."""

    job: str
    sum: int
    min_devices: int
    devices: Blob
    number: int


class KeyHolder:
    """Keeps the daemon's key, and answers the primary."""

    def __init__(
        self,
        role: Role,
        folder: Folder,
        vouch: Vouch | None,
        changed: Callable[[], None],
        stored: Callable[[], Mapping[str, Buffer]] = dict,
    ) -> None:
        """It calls `changed` when `own` has. `stored` gives the blobs that it need not fetch."""
        self.own: Holder | None = None  # None while it cannot be a holder
        self.vouched: VouchedHolder | None = None
        self.blobs: dict[str, Buffer] = {}  # its sums, for the primary to pull
        self.fetcher = Fetcher(role)
        self._role, self._folder, self._vouch = role, folder, vouch
        self._changed, self._stored = changed, stored
        self._key: crypto.PrivateKey | None = None
        self._notes: Notes = {}
        self._state: State | None = None
        self._duty: Duty | None = None
        self._answers: dict[tuple[int, ...], StreamSum | None] = {}  # None while it is worked out
        self._writing = False
        self._retry_at = math.inf
        role.handle(Unmask, self._on_unmask)

    @property
    def proof_wanted(self) -> bool:
        return bool(self._state and self._state.proofs_wanted)

    def reported(self) -> dict[str, Any]:
        """The fields of this daemon's report. The proof is large, so it goes only when wanted."""
        return {"holder": self.own, "vouched": self.vouched if self.proof_wanted else None}

    def load(self) -> None:
        self._writing, self._retry_at = True, math.inf
        self._role.work(self._read, self._loaded, self._failed, lane=LANE)

    def tick(self) -> None:
        self.fetcher.tick()
        if self._role.now >= self._retry_at:
            self.load()

    def follow(self, state: State) -> None:
        self._state = state
        if (duty := self._duty_in(state)) != self._duty:
            self._duty, self._answers, self.blobs = duty, {}, {}
            self.fetcher.keep_only(())
        if duty is None or self._writing or not state.step or state.step.proposal:
            return
        if self._may_note(duty) and not self._has_noted(duty):
            self._note(duty)
        else:
            noted = Noted(devices=duty.devices.digest, refused=not self._has_noted(duty))
            self._role.tell_daemon(Peer("server", state.step.primary), noted)

    def _duty_in(self, state: State) -> Duty | None:
        job = state.committed.job if state.committed else None
        secure, own = job.secure if job else None, self.own
        if not (job and secure and secure.masked and own and own in secure.holders):
            return None
        devices, number = secure.masked.devices, secure.holders.index(own)
        return Duty(job.id, secure.masking.sum, secure.min_devices, devices, number)

    def _may_note(self, duty: Duty) -> bool:
        return duty.job not in self._notes or self._notes[duty.job][0] < duty.sum

    def _has_noted(self, duty: Duty) -> bool:
        return self._notes.get(duty.job) == (duty.sum, duty.devices.digest)

    def _note(self, duty: Duty) -> None:
        assert self._key
        others = [entry for entry in self._notes.items() if entry[0] != duty.job]
        notes = dict([*others[1 - JOBS_KEPT :], (duty.job, (duty.sum, duty.devices.digest))])
        self._writing, write = True, partial(self._write, self._key, notes)
        self._role.work(write, lambda _: self._written(notes), self._failed, lane=LANE)

    def _read(self) -> tuple[crypto.PrivateKey, Notes, VouchedHolder | None]:
        key, notes = crypto.PrivateKey(), {}
        try:
            fields = json.loads(unframe(FILE, self._folder.read(FILE)))
            key = crypto.PrivateKey(bytes.fromhex(fields["key"]))
            notes = {job: (sum, digest) for job, (sum, digest) in fields["notes"].items()}
        except FileNotFoundError:
            pass
        except Damaged:
            self._role.log.error("the key holder's file is damaged; going on with a new key")
        self._write(key, notes)  # also shows that the disk takes notes
        role, id = self._role.me
        own = Holder.model_validate({"role": role, "id": id, "key": key.public})
        return key, notes, self._vouch(own) if self._vouch else VouchedHolder(**dict(own))

    def _write(self, key: crypto.PrivateKey, notes: Notes) -> None:
        content = json.dumps({"key": key.secret.hex(), "notes": notes})
        self._folder.write(FILE, *frame(content.encode()))

    def _loaded(self, found: tuple[crypto.PrivateKey, Notes, VouchedHolder | None]) -> None:
        self._key, notes, self.vouched = found
        self.own = self.vouched and self.vouched.without_proof()
        self._changed()
        self._written(notes)

    def _written(self, notes: Notes) -> None:
        self._notes, self._writing = notes, False
        if self._state:
            self.follow(self._state)

    def _failed(self, error: Exception) -> None:
        if not isinstance(error, OSError):
            raise error
        self._role.log.error("no key holder until its state folder is mended", error=str(error))
        self.own = self.vouched = None
        self._retry_at = self._role.now + RETRY_SECONDS
        self._changed()

    def _on_unmask(self, primary: Peer, unmask: Unmask) -> None:
        duty, streams = self._duty, unmask.streams
        if duty is None or unmask.devices != duty.devices.digest or not self._has_noted(duty):
            return
        if len({duty.number, *unmask.noted}) < NEEDED or duty.number in streams:
            return
        if streams in self._answers:
            self._answer(primary, unmask)
        elif (data := self._stored().get(duty.devices.digest)) is not None:
            self._begin_sum(duty, primary, unmask, data)
        else:
            self.fetcher.want(
                duty.devices, [primary], partial(self._begin_sum, duty, primary, unmask)
            )

    def _begin_sum(self, duty: Duty, primary: Peer, unmask: Unmask, data: Buffer) -> None:
        def done(result: tuple[Blob, Buffer] | list[str]) -> None:
            if duty != self._duty:
                return
            answer = StreamSum(devices=unmask.devices, streams=unmask.streams)
            if isinstance(result, list):
                answer = answer.model_copy(update={"unopened": tuple(result[:MOST_NAMED])})
            else:
                answer = answer.model_copy(update={"total": result[0]})
                self.blobs[result[0].digest] = result[1]
            self._answers[unmask.streams] = answer
            self._answer(primary, unmask)

        assert self._key
        self._answers[unmask.streams] = None
        self._role.work(
            partial(sum_streams, self._key, duty, unmask.streams, data), done, lane=LANE
        )

    def _answer(self, primary: Peer, unmask: Unmask) -> None:
        if answer := self._answers[unmask.streams]:
            data = self.blobs[answer.total.digest] if answer.total else None
            if data is not None and primary == self._role.me:
                answer = answer.model_copy(update={"data": data})
            elif data is not None and len(data) <= unmask.credit:
                answer = answer.model_copy(update={"data": bytes(data)})
            self._role.tell_daemon(primary, answer)


def sum_streams(
    key: crypto.PrivateKey, duty: Duty, streams: Sequence[int], data: Buffer
) -> tuple[Blob, Buffer] | list[str]:
    """The sum of these streams for each open part, or the devices whose envelopes do not open."""
    from fedbus_core.secure.device_set import DeviceSet
    from fedbus_core.secure.sums import Sums  # so that a coordinator loads numpy only for this

    devices = DeviceSet.decode(data)
    # The set's own word is not taken for what the envelopes must be bound to.
    context = devices.context._replace(job=duty.job, sum=duty.sum, min_devices=duty.min_devices)
    parts, sums, unopened = devices._replace(context=context).open_parts(), Sums(), []
    wanted = set(parts)
    for id, (layout, envelopes) in devices.devices.items():
        seeds = key.open(envelopes, duty.number, context, id)
        if seeds is None:
            unopened.append(id)
        elif not unopened:
            own = [crypto.stream(seeds[number]) for number in streams]
            sums.add_streams(devices.layouts[layout], own, wanted)
    if unopened:
        return unopened
    total = sums.encode(parts)
    return Blob.of(total), total
