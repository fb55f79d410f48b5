"""The operator's client: `Operator` on a shell, behind calls that can be awaited."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

from fedbus.client.connection import ConnectionOptions
from fedbus.client.lookout import Gone, Lookout
from fedbus.client.operator import Operator
from fedbus_core.blob import Blob, Buffer
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import JobState
from fedbus_core.protocol.control import SILENCE, State
from fedbus_core.protocol.operator import DeviceList, JobSettings, Verb
from fedbus_core.protocol.reasons import WaitCode, Waiting
from fedbus_core.revoked import Revoked
from fedbus_core.screening import Baseline
from fedbus_core.secure.holders import HOLDERS, TooFewHolders, VouchedHolder
from fedbus_core.settings.trees import WITHOUT_MASKS

if TYPE_CHECKING:
    from fedbus_core.brief import Brief  # which loads numpy

LOOK_SECONDS = 0.2  # between checks for what no message announces, such as silence
WAIT_SECONDS = 10.0  # for a leader and servers; a takeover fits in it
PAGE_SECONDS = 1.0  # before a page is asked for again
PAGE_TRIES = 10  # the leader drops a dead server long before the last try
HOLDERS_SECONDS = 3.0  # for enough key holders to come online
BROKER_CURE = "Check --broker, the network, and that the broker runs"
SILENT_BROKER_CURE = "It has stopped answering. Check the network, or restart the broker"
LEADER_CURE = "Start one with `fedbus coordinator`, or check --fleet"
# The broker passes nothing to a kit that has no rights, which looks like a fleet without a leader.
LEADER_CURE_WITH_KIT = (
    "Start one with `fedbus coordinator`. If one runs, `fedbus doctor` checks this kit's rights"
)

Answer = Callable[[str | None], None]


class Client:
    """A connection to a fleet, for `async with`.

    It gives up after `patience` seconds without a broker (None: never), and after `timeout`
    seconds without a leader and servers. `on_look` is told again and again what it waits for, and
    may raise to end the wait.
    """

    def __init__(
        self,
        connection: ConnectionOptions,
        *,
        patience: float | None = 0,
        timeout: float = WAIT_SECONDS,
        on_look: Callable[[Waiting | None], None] = lambda _: None,
    ) -> None:
        self.connection = connection
        self.following: str | None = None  # the job that `waiting` and status are about
        self.on_state: list[Callable[[State], None]] = []
        self.past_jobs: dict[Blob, JobState] = {}  # read from the archive, where none changes
        self.on_look = [on_look]
        self._patience, self._timeout = patience, timeout
        self._seat = connection.seat()
        self._operator = Operator(self._seat.id, connection.topics, role=self._seat.role)
        self._lookout = Lookout(self._operator.me, connection.topics)
        self._operator.on_state = self._on_state
        self._pages: dict[str, DeviceList] = {}  # the last from each server
        self._operator.on_device_list = self._on_device_list
        self._settings: dict[tuple[str, str], JobSettings] = {}  # by server and brief
        self._operator.on_settings = self._on_settings
        roles = self._operator, self._lookout
        self._shell = self._seat.connection.shell(roles, patience=patience)
        self._fetching = asyncio.Lock()
        self._news = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._running = asyncio.create_task(self._shell.run())
        self._running.add_done_callback(lambda _: self._news.set())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._shell.stop()
        await asyncio.gather(self._running, return_exceptions=True)
        self._seat.leave()

    @property
    def connected(self) -> bool:
        return self._operator.connected

    @property
    def state(self) -> State | None:
        """What a live leader says. Never the broker's retained copy."""
        operator = self._operator
        fresh = operator.connected and monotonic() - operator.state_at < SILENCE
        return operator.state if fresh else None

    @property
    def last_known(self) -> State | None:
        return self._operator.state or self._operator.stored

    @property
    def waiting(self) -> Waiting | None:
        """What this client or the fleet waits for."""
        if (state := self.state) is None:
            broker = f"the broker at {self.connection.endpoint}"
            if not self._operator.connected:
                cause = self._shell.why_unconnected
                cure = f"{cause[0].upper()}{cause[1:]}. {BROKER_CURE}" if cause else BROKER_CURE
                return Waiting(code=WaitCode.BROKER, what=broker, cure=cure)
            if self._lookout.is_broker_silent(monotonic()):
                return Waiting(code=WaitCode.BROKER, what=broker, cure=SILENT_BROKER_CURE)
            cure = LEADER_CURE_WITH_KIT if self.connection.kit else LEADER_CURE
            return Waiting(code=WaitCode.LEADER, what="a leader", cure=cure)
        return state.reason_of(self.following) if self.following else state.reason

    @property
    def gone(self) -> list[Gone]:
        return self._lookout.gone(self.state)

    async def until(self, condition: Callable[[], object], seconds: float = math.inf) -> bool:
        """Whether the condition came true in time."""
        deadline = monotonic() + seconds
        while not condition():
            if self._running.done():
                self._running.result()
            if (left := deadline - monotonic()) <= 0:
                return False
            for on_look in self.on_look:
                on_look(self.waiting)
            self._news.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(min(left, LOOK_SECONDS)):
                    await self._news.wait()
        return True

    async def look(self, seconds: float) -> State | None:
        """The live state, if a leader answers within this time of connecting."""
        await self.until(lambda: self._operator.connected or self._operator.state)
        await self.until(lambda: self.state, seconds)
        return self.state

    async def ready(self) -> State:
        """A state that a quorum vouches for, with a server to ask."""
        await self._attend(self._is_ready, self._is_ready)
        assert self._operator.state
        return self._operator.state

    async def staffed(self) -> State:
        """A live state with a server in it. There may be no quorum."""
        await self._attend(self._is_staffed, self._is_staffed)
        assert self._operator.state
        return self._operator.state

    async def job(self) -> JobState:
        """The job that a command is about when it has no --job."""
        record = (await self.ready()).committed
        if (job := record.default_job() if record else None) is None:
            raise FedbusError("This fleet has no job. Start one with `fedbus submit JOB.toml`.")
        return job

    async def submit(
        self,
        brief: "Brief",
        weights: Buffer,
        fleet_size: int | None = None,
        baseline: Baseline | None = None,
        kind: str | None = None,
    ) -> str:
        """Returns the job's id, once the job is committed."""
        await self.ready()
        if brief.job.secure:
            try:
                brief = brief.model_copy(update={"holders": await self._holders()})
            except TooFewHolders as error:
                raise (
                    FedbusError(f"{error} {WITHOUT_MASKS}") if brief.job.trees else error
                ) from None
        ids = []
        submit = partial(
            self._operator.submit,
            brief,
            weights,
            fleet_size=fleet_size,
            baseline=baseline,
            kind=kind,
        )
        await self._ask(lambda done: ids.append(submit(done)))
        return ids[0]

    async def command(self, verb: Verb, **content: Any) -> State:
        """Returns the state in which the command has been carried out."""
        if verb == "recover":  # it is for a fleet that cannot become ready
            await self._attend(lambda: self.state, lambda: self.state)
        else:
            await self.ready()
        await self._ask(partial(self._operator.command, verb, **content))
        assert self._operator.state
        return self._operator.state

    async def revoke(self, revoked: Revoked, names: str = "") -> None:
        """Replaces the servers' list. `names` tells the audit trail who is new in it."""
        await self.ready()
        await self._ask(partial(self._operator.revoke, revoked, names=names))

    async def fetch(self, blob: Blob, name: str | None = None) -> Buffer | None:
        """None if no server holds it."""
        self._require_operator()
        return await self.view(blob, name)

    async def view(self, blob: Blob, name: str | None = None) -> Buffer | None:
        """As `fetch`, for what a viewer gets too: a job, its history, scores or statistics."""
        outcome: list[Buffer | None] = []
        servers: set[str] = set()

        def end(data: Buffer | None = None) -> None:
            outcome.append(data)
            self._news.set()

        def has_ended() -> bool:
            nonlocal servers
            if not outcome and self.state and self._is_ready() and servers != {*self.state.servers}:
                servers = {*self.state.servers}
                fetch = partial(self._operator.fetch, name or blob.digest, blob, end, end)
                self._shell.call(self._operator, fetch)
            return bool(outcome)

        async with self._fetching:
            try:
                await self._attend(has_ended, self._is_ready)
            finally:
                self._operator.fetcher.keep_only(())
        return outcome[0]

    async def list_devices(self, server: str, after: str) -> DeviceList | None:
        """The server's page of devices after this id. None if the server has gone."""

        def page() -> DeviceList | None:
            heard = self._pages.get(server)
            return heard if heard and heard.after == after else None

        self._pages.pop(server, None)
        for _ in range(PAGE_TRIES):
            if server not in (await self.staffed()).servers:
                return None
            self._shell.call(self._operator, self._operator.ask_device_list, server, after)
            if await self.until(page, PAGE_SECONDS):
                return page()
        raise FedbusError(
            f"Server {server} does not list its devices. Check that the broker lets this user "
            f"read {self.connection.topics.census('+')}."
        )

    async def settings(self, job: JobState) -> dict[str, str]:
        """Each key of the job's file, such as "train.epochs", with its value as text."""
        for server in (await self.staffed()).servers:
            key = server, job.brief.digest
            self._shell.call(self._operator, self._operator.ask_settings, server, job.brief)
            await self.until(partial(self._settings.get, key), SILENCE)
            if (answer := self._settings.pop(key, None)) and answer.values:
                return answer.values
        raise FedbusError(f"No server that is online holds {job.name!r}. See `fedbus status`.")

    def _require_operator(self) -> None:
        self.connection.require("operator")
        if self._seat.role == "viewer":
            raise FedbusError("This login is a viewer's, which only reads. Use an operator's.")

    async def _holders(self) -> tuple[VouchedHolder, ...]:
        self._require_operator()
        operator, began = self._operator, monotonic()
        operator.holders = None
        while len(operator.holders or ()) < HOLDERS:
            # Daemons that were started together with this command may still be on their way.
            if operator.holders is not None and monotonic() - began > HOLDERS_SECONDS:
                raise TooFewHolders(operator.holders)
            if monotonic() - began > HOLDERS_SECONDS + self._timeout:
                raise FedbusError(
                    "The leader names no key holders. Install this release of Fedbus on all "
                    "servers and coordinators."
                )
            self._shell.call(operator, operator.ask_holders)
            pause = min(0.02 + monotonic() - began, PAGE_SECONDS / 2)
            await self.until(lambda: len(operator.holders or ()) == HOLDERS, pause)
        assert operator.holders
        return operator.holders

    async def _ask(self, action: Callable[[Answer], object]) -> None:
        self._require_operator()
        answers: list[str | None] = []

        def done(refusal: str | None) -> None:
            answers.append(refusal)
            self._news.set()

        self._shell.call(self._operator, action, done)
        await self._attend(lambda: answers, lambda: self._is_ready() and not self._is_stuck())
        if answers[0] is not None:
            raise FedbusError(answers[0])

    async def _attend(self, done: Callable[[], object], able: Callable[[], object]) -> None:
        """Waits until `done`, and raises once the fleet has not been `able` for the timeout.

        While the fleet is able to answer there is no limit, since a model may be on a slow link.
        """
        while not done():
            if self._patience is not None:  # the shell gives up by itself, and knows the cause
                await self.until(lambda: done() or self._operator.connected)
            if not await self.until(lambda: done() or able(), self._timeout):
                what = self.waiting.text if self.waiting else "its servers"
                raise FedbusError(
                    f"Fleet {self.connection.fleet_name!r} is still waiting, after "
                    f"{self._timeout:g} s, for {what}."
                )
            await self.until(lambda: done() or not able())

    def _is_ready(self) -> bool:
        state = self.state
        return bool(state and state.settled and any(not s.trouble for s in state.servers.values()))

    def _is_staffed(self) -> bool:
        return bool(self.state and self.state.servers)

    def _is_stuck(self) -> bool:
        return bool(self.state and self.state.step and self.state.reason)

    def _on_device_list(self, server: str, page: DeviceList) -> None:
        self._pages[server] = page
        self._news.set()

    def _on_settings(self, server: str, answer: JobSettings) -> None:
        self._settings[server, answer.brief] = answer
        self._news.set()

    def _on_state(self) -> None:
        assert self._operator.state
        self._lookout.note(self._operator.state, self._operator.state_at)
        for on_state in self.on_state:
            on_state(self._operator.state)
        self._news.set()
