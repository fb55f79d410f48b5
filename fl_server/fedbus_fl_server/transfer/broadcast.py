"""Sends the model once for all devices on fast links that wait for it together."""

import math
from collections import Counter
from collections.abc import Mapping

from fedbus_core.blob import Buffer
from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Request
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Pull
from fedbus_core.transfer.sender import Sender

QUIET_SECONDS = 0.1  # start when no device has joined for this long
GATHER_SECONDS = 1.0
LONGEST_GATHER = 1.7  # where invitations go out slowly. After 2 s a device asks again.
STALL_SECONDS = 1.0
QUICK_SECONDS = 2.0  # a round that is over this soon has had no slow link


class ModelBroadcast:
    """It moves at the pace of its slowest member's credit, and starts once in a round.

    A member that loses a chunk pulls the rest by itself. If one holds the others up, they all do.

    In quick rounds, waiting for the requests would be much of the time. So devices may ask a round
    ahead, and a model that is one message then goes out early, before the invitations.
    """

    def __init__(
        self, role: Role, sender: Sender, topic: str, forms: Mapping[str, Buffer], upload: int
    ) -> None:
        """Of the model's `forms`, it takes the one that its first member asks for.

        `upload` is the size of an update.
        """
        self._upload, self._names = upload, set(forms)
        self._asked_ahead, self._all_asked = 0, True  # of the devices that listen
        self._role, self._sender, self._topic, self._forms = role, sender, topic, forms
        self._name = ""
        self._model: Buffer = b""
        self._members: dict[str, Pull] = {}  # each one's last
        self._credits: Counter[int] = Counter()  # how many members' credit ends at each byte
        self._sent = 0
        self._started = False
        self._opened = self._first = self._moved = role.now

    def note_request(self, request: Request) -> None:
        if request.shared:
            self._asked_ahead += 1
            self._all_asked &= request.early is not None

    def send_early(self, last: "ModelBroadcast", name: str) -> None:
        """Send this form now, if all who listened in the `last` round have asked for it."""
        model, role = self._forms.get(name), self._role
        is_wanted = last._asked_ahead > 1 and last._all_asked and name not in last._names
        is_quick = role.now - last._opened < QUICK_SECONDS and role.most_messages == math.inf
        if is_wanted and is_quick and model and len(model) <= self._sender.chunk:
            self._started = True
            pull = Pull(name=name, start=0, end=len(model), chunk=self._sender.chunk)
            self._sender.send(self._topic, pull, model)

    def join(self, device: str, pull: Pull) -> bool:
        if self._started or pull.name not in self._forms or pull.start or device in self._members:
            return False
        # Devices that get a model together also answer together, which a limit on messages would
        # cut short. So there, it is only for downloads that would take longer than the uploads.
        size, is_limited = len(self._forms[pull.name]), self._role.most_messages < math.inf
        if is_limited and size <= max(self._sender.chunk, self._upload):
            return False
        if not self._members:
            self._first, self._name, self._model = self._role.now, pull.name, self._forms[pull.name]
        elif pull.name != self._name:
            return False
        self._moved = self._role.now
        self._enter(device, pull)
        self._role.wake(self._moved + QUIET_SECONDS)
        return True

    def extend(self, device: str, pull: Pull) -> bool:
        """Whether the broadcast will deliver this pull."""
        if pull.name != self._name or (last := self._members.pop(device, None)) is None:
            return False
        self._credits -= Counter({last.end: 1})
        if stays := pull.start == last.end:
            self._enter(device, pull)
        self._move()
        return stays

    def start(self) -> None:
        """Nobody else is expected."""
        # The last to join may have only just subscribed.
        if self._members and not self._started and self._role.due(self._moved + self._sender.lag):
            self._started = True
            self._move()

    def close(self) -> None:
        self._members.clear()
        self._forms, self._model = {}, b""

    def tick(self) -> None:
        if not self._members:
            return
        if not self._started:
            gather = GATHER_SECONDS if self._role.most_messages == math.inf else LONGEST_GATHER
            if self._role.due(min(self._moved + QUIET_SECONDS, self._first + gather)):
                self.start()
        elif self._role.due(self._moved + STALL_SECONDS):
            self._fall_back_to_unicast()

    def _enter(self, device: str, pull: Pull) -> None:
        self._members[device] = pull
        self._credits[pull.end] += 1

    def _move(self) -> None:
        if not self._started:
            return
        if len(self._members) < 2:
            self._fall_back_to_unicast()
        elif (end := min(self._credits)) > self._sent:
            chunk = min(pull.chunk for pull in self._members.values())
            pull = Pull(name=self._name, start=self._sent, end=end, chunk=chunk)
            self._sender.send(self._topic, pull, self._model)
            self._sent, self._moved = end, self._role.now
            if end >= len(self._model):
                self._members.clear()

    def _fall_back_to_unicast(self) -> None:
        for device, pull in self._members.items():
            rest = pull.model_copy(update={"start": self._sent})
            self._sender.send(self._role.inbox(Peer("device", device)), rest, self._model)
        self._members.clear()
