"""A fleet with generated files on loopback, and clients that use its kits."""

import asyncio
import queue
import ssl
import subprocess
import threading
from contextlib import contextmanager

import pytest
from paho.mqtt import client as mqtt

from fedbus.client.connection import ConnectionOptions
from fedbus.fleet.folder import FleetFolder
from fedbus.fleet.kit import Kit
from fedbus.fleet.settings import Settings
from fedbus_broker.local import start
from fedbus_broker.mqtt.address import Address
from fedbus_broker.shell.workers import Workers
from fedbus_edge_client.agent import Agent
from fedbus_edge_client.training.loading import load_trainer
from tests.end_to_end import toy
from tests.end_to_end.harness import SECONDS, wait_for
from tests.end_to_end.watched import WatchedFleet
from tests.stored.fleets import FleetWithKits

ROOT = "fedbus/default/"


def new_fleet(path, days=730, fleet="default", server="s1"):
    if not start.find_mosquitto():
        pytest.skip("Mosquitto is not installed")
    settings = Settings(
        fleet=fleet,
        topic_prefix="fedbus",
        hosts=[start.HOST],
        port=start.free_port(),
        days=days,
    )
    with FleetFolder.create(path, settings) as folder:
        folder.add("server", server, coordinates=True)
        folder.add("operator", "me")
    return FleetFolder(path)


def bare_broker(folder):
    """Mosquitto on the folder's files, with no registrar. Gives its pid."""
    return start.mosquitto(folder.configure().read_text())


class SecureFleet(WatchedFleet):
    """Commands use the operator's kit, and daemons the kit that is named for them.

    The broker's hold lasts 5 s longer if the fleet's first `server` is never started.
    """

    def __init__(self, path, days=730, server="s1"):
        super().__init__(path, "")
        self.hub = new_fleet(path / "fleet", days, server=server)
        self.variables = {"FEDBUS_KIT": str(self.hub.kit("me"))}

    def connection(self):
        return ConnectionOptions(kit=Kit.read(self.hub.kit("me")))

    def serve(self, folder=None, *options):
        folder = folder or self.hub
        process = self.start(f"serve-{folder.path.name}", "fleet", "serve", folder.path, *options)
        wait_for(lambda: '"connected"' in process.log or not process.alive)
        assert process.alive, process.log
        return process

    def member(self, role, name, kit, *options):
        options += ("--trainer", toy.TRAINER) * (role == "agent")
        state = self.folder / "state" / name
        return self.start(name, role, "--kit", kit, "--state", state, *options)


class InitFleet(FleetWithKits, WatchedFleet):
    """A fleet from `fedbus fleet init`, whose status is read in this process."""

    def connection(self):
        return ConnectionOptions(kit=Kit.read(self.folder / "fleet/kits/operator"))


class Tool:
    """Another program's MQTT client, with a kit. It subscribes to everything."""

    def __init__(self, kit, port=None, client_id="", host=start.HOST):
        kit = Kit.read(kit)
        self.heard, self._events = [], queue.Queue()
        client = mqtt.Client(
            mqtt.CallbackAPIVersion.VERSION2, client_id, None, None, mqtt.MQTTv5, "tcp", False
        )
        client.tls_set(kit.ca, kit.certificate(), kit.key)
        client.on_message = lambda _, __, message: self.heard.append(message.topic)
        client.on_connect = lambda *_: client.subscribe("#")
        client.on_subscribe = lambda *_: self._events.put("subscribed")
        client.on_disconnect = lambda *_: self._events.put("disconnected")
        client.on_publish = lambda _, __, ___, reason, ____: self._events.put(str(reason))
        client.connect(host, port or Address.parse(kit.broker.partition(",")[0]).port)
        client.loop_start()
        self._client = client
        self.admitted = self._events.get(timeout=SECONDS) == "subscribed"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.disconnect()

    def write(self, topic, payload=b"x", retain=False):
        """Whether the broker took it. What it had for this client before then has arrived."""
        self._client.publish(ROOT + topic, payload, qos=1, retain=retain)
        verdict = self._events.get(timeout=SECONDS)
        assert verdict in ("Success", "No matching subscribers", "Not authorized"), verdict
        return verdict != "Not authorized"


def admits(kit, port=None, host=start.HOST):
    try:
        with Tool(kit, port, host=host) as tool:
            return tool.admitted
    except (ssl.SSLError, ConnectionError):
        return False


@contextmanager
def devices(kits, function=toy.TRAINER):
    """Agents, all on one thread of this process."""

    async def run():
        workers, shells, trainer = Workers(), [], load_trainer(function)
        for connection in (ConnectionOptions(kit=Kit.read(kit)) for kit in kits):
            shells.append(
                connection.shell([Agent(connection.kit.id, connection.topics, trainer)], workers)
            )
        running = asyncio.gather(*(shell.run() for shell in shells))
        await asyncio.to_thread(over.wait)
        for shell in shells:
            shell.stop()
        await running

    over = threading.Event()
    thread = threading.Thread(target=lambda: asyncio.run(run()))
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def password_file(path, passwords):
    path.write_text("".join(f"{user}:{password}\n" for user, password in passwords.items()))
    subprocess.run(["mosquitto_passwd", "-U", path], check=True)
    return path
