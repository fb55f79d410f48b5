import resource
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from fedbus_broker.local import start
from fedbus_broker.local.child_process import child
from fedbus_broker.local.start import local_broker
from fedbus_core.errors import FedbusError
from fedbus_fl_server.devices.roster import MOST_DEVICES
from tests.broker.toys import Toy, in_loop, running, until
from tests.brokers import Mosquitto, confine_mosquitto


def listens(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


@in_loop
async def test_without_mosquitto_the_embedded_broker_serves(monkeypatch):
    monkeypatch.setattr(start, "find_mosquitto", lambda: None)
    with local_broker() as broker:
        assert broker.kind == "embedded amqtt"
        async with running(broker.url, Toy()):
            pass
    assert not listens(broker.port)


@in_loop
async def test_the_embedded_broker_serves_where_mosquitto_is_confined(tmp_path, monkeypatch):
    confine_mosquitto(tmp_path, monkeypatch)
    with local_broker() as broker:
        assert broker.kind == "embedded amqtt"
        async with running(broker.url, Toy()):
            pass


def test_a_child_may_open_a_file_for_each_device():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    with child(["/bin/sh", "-c", "ulimit -n"], stdout=subprocess.PIPE) as process:
        soft = int(process.stdout.readline())
    assert soft == hard or soft > MOST_DEVICES


@in_loop
async def test_a_broker_outlives_the_thread_that_started_it():
    with ExitStack() as stack:
        with ThreadPoolExecutor(1) as thread:
            broker = thread.submit(stack.enter_context, local_broker()).result()
        async with running(broker.url, Toy(), patience=0):
            assert not listens(broker.port, "127.0.0.2")
    assert not listens(broker.port)


def test_a_taken_port_is_named(embedded):
    with (
        pytest.raises(FedbusError, match=f"port {embedded.port}: address already in use"),
        local_broker(embedded.port),
    ):
        pass


def test_a_broker_that_cannot_start_says_why():
    with pytest.raises(FedbusError, match=r"did not start: .*Error"), Mosquitto("nonsense true"):
        pass


PARENT = """
import sys, time
from fedbus_broker.local import start
from fedbus_broker.local.start import local_broker
with local_broker(embedded=sys.argv[1] == "True") as broker:
    print(broker.port, flush=True)
    time.sleep(60)
"""


@pytest.mark.parametrize("embed", [False, True])
@in_loop
async def test_a_broker_dies_with_a_parent_that_is_killed(embed):
    with child([sys.executable, "-c", PARENT, str(embed)], stdout=subprocess.PIPE) as parent:
        port = int(parent.stdout.readline())
        assert listens(port)
        parent.kill()
        await until(lambda: not listens(port))
