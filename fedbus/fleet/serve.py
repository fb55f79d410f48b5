"""`fleet serve`: runs the registrar and Mosquitto, which it reloads when the members change."""

import asyncio
import fcntl
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import structlog

from fedbus.client.client import Client
from fedbus.client.connection import ConnectionOptions
from fedbus.fleet.enrolment import Answer, Application, Renewal
from fedbus.fleet.folder import REGISTRAR, FleetFolder
from fedbus.fleet.kit import Kit
from fedbus.fleet.members_db import Versions
from fedbus.fleet.registrar import EnrolmentPolicy, Registrar
from fedbus.fleet.revocation.collector import Collector
from fedbus.fleet.revocation.servers_copy import ServersCopy
from fedbus.fleet.settings import HUB
from fedbus_broker.local.child_process import child
from fedbus_broker.local.start import MALLOC, START_SECONDS, UNREADABLE, find_mosquitto
from fedbus_broker.shell.shell import Shell
from fedbus_core.errors import FedbusError

log = structlog.get_logger()

LOOK_SECONDS = 0.1  # between checks of the members' database
RELOAD_SECONDS = 5.0


def serve(folder: FleetFolder, metrics: tuple[str, int] | None = None) -> None:
    """Runs until SIGTERM or SIGINT. `metrics` is the host and the port to serve metrics on."""
    program = find_mosquitto()
    if program is None:
        raise FedbusError(
            "Mosquitto is not installed. Install it, as with `apt install mosquitto`."
        )
    registrar = Registrar(folder.settings.topics, partial(_decide, folder, EnrolmentPolicy(folder)))
    with _lock(folder, fcntl.LOCK_EX) as alone, ExitStack() as stack:
        if not alone:
            raise FedbusError(f"Another `fedbus fleet serve` is running on {folder.path}.")
        if metrics:
            from fedbus.fleet.metrics import monitored  # which loads a web server

            stack.enter_context(monitored(folder, registrar, *metrics))
        command = [program, "-c", str(folder.configure(on_hold=True))]
        with child(command, stderr=subprocess.PIPE, env=MALLOC | os.environ) as process:
            asyncio.run(_attend(folder, _Mosquitto(process, folder.path), registrar))
        FleetFolder(folder.path).configure()  # for a Mosquitto that runs on these files by itself


def await_reload(folder: FleetFolder) -> bool:
    """Waits for a running `fleet serve` to reload its broker. False if none runs, or it is late."""
    return _await(folder, lambda versions: versions.loaded)


def await_copy(folder: FleetFolder) -> bool:
    """Waits for a server or a coordinator to store the folder's revocations. False if none does."""
    return _await(folder, lambda versions: versions.kept)


def _await(folder: FleetFolder, version: Callable[[Versions], int]) -> bool:
    with _lock(folder, fcntl.LOCK_SH) as unserved:
        if unserved:
            return False
    deadline = time.monotonic() + RELOAD_SECONDS
    wanted = folder.versions().written
    while (behind := version(folder.versions()) < wanted) and time.monotonic() < deadline:
        time.sleep(LOOK_SECONDS / 4)
    return not behind


class _Mosquitto:
    """Watches Mosquitto's process: relays its log, and detects from it each start and reload."""

    def __init__(self, process: subprocess.Popen[bytes], folder: Path) -> None:
        self._process, self._folder = process, folder.resolve()
        self._is_confined = False
        self._ready = threading.Event()
        self._error = "it gave no cause"
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    async def ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self._ready.is_set():
            self.check()
            if time.monotonic() > deadline:
                raise FedbusError("Mosquitto does not answer. Check its files in broker/conf.d.")
            await asyncio.sleep(0.005)

    async def reload(self) -> None:
        self._ready.clear()
        self._process.send_signal(signal.SIGHUP)
        await self.ready()  # it has one thread, so it passes no message until it is done

    def check(self) -> None:
        if self._process.poll() is not None:
            self._reader.join(0.2)
            if self._is_confined:
                raise FedbusError(
                    f"Mosquitto may not read its files in {self._folder}. If AppArmor confines it, "
                    "as on Ubuntu, add this line to /etc/apparmor.d/local/mosquitto:\n"
                    f'  "{self._folder}/{{,**}}" r,\n'
                    "Then run: sudo apparmor_parser -r /etc/apparmor.d/mosquitto"
                )
            if (status := self._process.returncode) < 0:  # its last error is then not the cause
                raise FedbusError(f"Mosquitto was ended by a signal: {signal.strsignal(-status)}.")
            raise FedbusError(f"Mosquitto has ended: {self._error}")

    def _read(self) -> None:
        assert self._process.stderr
        # Read from a duplicate: closing the original would block while this thread reads it.
        with open(os.dup(self._process.stderr.fileno()), errors="replace") as lines:
            for line in lines:
                text = line.strip().lstrip("0123456789").removeprefix(": ")
                if text.endswith(" running") or text.startswith("Reloading config"):
                    self._ready.set()
                elif "error" in text.lower():
                    self._error = text
                    self._is_confined |= UNREADABLE in text
                    log.warning("mosquitto", said=text)
                else:
                    log.debug("mosquitto", said=text)


async def _attend(folder: FleetFolder, broker: _Mosquitto, registrar: Registrar) -> None:
    settings = folder.settings
    connection = ConnectionOptions(settings.local.origin, kit=Kit.read(folder.kit(REGISTRAR)))
    collector = Collector(folder)
    shell = Shell([registrar, collector], connection.endpoint, client_id=REGISTRAR)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, shell.stop)
    await broker.ready()
    running = asyncio.create_task(shell.run())
    sharing = asyncio.create_task(_share_revocations(folder))
    log.info("serving", fleet=settings.fleet, site=settings.site, broker=settings.url)
    try:
        while not running.done():
            broker.check()
            if sharing.done():
                sharing.result()
            await asyncio.to_thread(folder.follow_clock)
            written, loaded, _ = await asyncio.to_thread(folder.versions)
            if written != loaded:
                await broker.reload()
                await asyncio.to_thread(_note_loaded, folder, written)
                shell.call(collector, collector.refresh)
            await asyncio.wait([running], timeout=LOOK_SECONDS)
        running.result()
    finally:
        running.cancel()
        sharing.cancel()
    log.info("stopped")


def _decide(
    folder: FleetFolder, policy: EnrolmentPolicy, user: str, question: Application | Renewal
) -> Answer | None:
    answer = policy(user, question)
    if isinstance(question, Application):  # a reissued device must find its new rules loaded
        await_reload(folder)
    return answer


async def _share_revocations(folder: FleetFolder) -> None:
    if folder.settings.site == HUB:  # only the hub has the operator's kit that this needs
        async with Client(ServersCopy.connection(folder), patience=None) as client:
            await ServersCopy(folder, client).keep()


def _note_loaded(folder: FleetFolder, version: int) -> None:
    with folder.members_db(write=True) as db:
        db.note_loaded(version)


@contextmanager
def _lock(folder: FleetFolder, kind: int) -> Iterator[bool]:
    """Tries to lock the broker's folder for the block, and yields whether it got the lock."""
    file = os.open(folder.broker, os.O_RDONLY)
    try:
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
            free = True
        except BlockingIOError:
            free = False
        yield free
    finally:
        os.close(file)
