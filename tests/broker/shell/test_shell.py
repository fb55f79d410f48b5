import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from fedbus_broker.local.child_process import child
from fedbus_broker.local.start import free_port
from fedbus_broker.shell import shell
from fedbus_core.errors import FedbusError
from fedbus_core.machine.machine import Publish, Subscribe, Unsubscribe, Work
from tests.broker.toys import Toy, in_loop, running, shell_for, until


def nowhere():
    return f"mqtt://127.0.0.1:{free_port()}"


@in_loop
async def test_it_outlasts_an_outage_and_says_once_what_it_waits_for(mosquitto):
    toy, results = Toy("t"), []
    with capture_logs() as logs:
        async with running(mosquitto.url, toy):
            mosquitto.stop()
            await until(lambda: "disconnect" in toy.events)
            toy.do(Publish("t", b"lost"), Work(lambda: 7, results.append, results.append))
            await until(lambda: toy.events.count("will") >= 3)
            assert results == [7]
            mosquitto.start()
            await until(lambda: toy.events.count("connect") == 2)
            toy.do(Publish("t", b"new"))
            await toy.sync()
    assert toy.events[:3] == ["start", "will", "connect"]
    assert toy.messages == [("t", b"new", False)]
    assert [line["event"] for line in logs] == [
        "connected",
        "lost the broker",
        "waiting for the broker",
        "connected",
    ]


@in_loop
async def test_the_next_address_is_tried_when_one_fails(mosquitto):
    toy = Toy()
    async with running(f"{nowhere()},{mosquitto.url}", toy, patience=0):
        assert toy.events[:4] == ["start", "will", "will", "connect"]


@in_loop
async def test_patience_runs_out_with_the_cause(mosquitto):
    toy = Toy()
    with pytest.raises(FedbusError, match=r"127\.0\.0\.1:\d+ \(connection refused\)"):
        await shell_for(nowhere(), toy, patience=0.3).run()
    assert toy.events.count("will") > 1
    with mosquitto.frozen(), pytest.raises(FedbusError, match="no answer"):
        await shell_for(mosquitto.url, Toy(), patience=0.1).run()


@in_loop
async def test_a_timer_follows_a_deadline_that_moves_either_way():
    early, late = Toy(), Toy()
    async with running(nowhere(), early, late, connected=False):
        now = time.monotonic()
        for toy, seconds in ((early, 100), (late, 0.01), (early, 0.05), (late, 0.1)):
            toy.shell.call(toy, setattr, toy, "deadline", now + seconds)
        await until(lambda: any(event[0] == "timer" for event in late.events))
    for toy, seconds in ((early, 0.05), (late, 0.1)):
        (fired,) = [event[1] for event in toy.events if event[0] == "timer"]
        assert fired >= now + seconds


@in_loop
async def test_a_flood_does_not_starve_the_timer(mosquitto):
    class Flooder(Toy):
        def on_message(self, topic, payload, retained):
            super().on_message(topic, payload, retained)
            if topic == "t":
                self.effects.append(Publish("t", payload))
                self.deadline = min(self.deadline, self.now + 0.02)

    toy = Flooder("t")
    async with running(mosquitto.url, toy):
        toy.do(*[Publish("t", b"again")] * 5000)
        await until(lambda: sum(event[0] == "timer" for event in toy.events) >= 3)
    assert toy.messages


@in_loop
async def test_machines_that_share_a_connection_get_only_their_own_messages(mosquitto):
    first, second = Toy("a/+", "both"), Toy("b/#", "both")
    async with running(mosquitto.url, first, second):
        first.do(Publish("a/1", b""), Publish("b/1/2", b""), Publish("both", b"1"))
        await first.sync()
        first.do(Unsubscribe("both"), Unsubscribe("b/#"), Publish("both", b"2"))
        await first.sync()
        second.do(Unsubscribe("both"), Publish("both", b"3", retain=True))
        await first.sync()
        first.do(Subscribe("both"))
        await first.sync()
    assert [message[:2] for message in first.messages] == [
        ("a/1", b""),
        ("both", b"1"),
        ("both", b"3"),
    ]
    assert [message[:2] for message in second.messages] == [
        ("b/1/2", b""),
        ("both", b"1"),
        ("both", b"2"),
    ]


@in_loop
async def test_machines_stop_in_order_and_a_stuck_one_is_left_behind(mosquitto, monkeypatch):
    class Slow(Toy):
        def on_stop(self):
            self.events.append("stop")

    first, stuck, last = Slow(), Slow(), Toy()
    async with running(mosquitto.url, first, stuck, last) as task:
        first.shell.stop()
        first.shell.stop()
        await first.sync()
        assert "stop" not in stuck.events
        monkeypatch.setattr(shell, "STOP_SECONDS", 0.05)
        first.shell.call(first, setattr, first, "stopped", True)
        assert "stop" in stuck.events
        assert "stop" not in last.events
        await task
    assert [toy.events.count("stop") for toy in (first, stuck, last)] == [1, 1, 1]


@in_loop
async def test_a_machine_may_stop_by_itself_or_before_any_connection(mosquitto):
    class Brief(Toy):
        def on_connect(self):
            self.effects.append(Publish("t", b"bye", retain=True))
            self.stopped = True

    await shell_for(mosquitto.url, Brief(will=Publish("t", b"died", retain=True))).run()
    toy = Toy("t")
    async with running(mosquitto.url, toy):
        assert toy.messages == [("t", b"bye", True)]

    toy = Toy()
    shell_for(nowhere(), toy).stop()
    await toy.shell.run()
    assert toy.events == ["start", "stop"]


@in_loop
async def test_an_exception_ends_the_run_and_fires_the_first_machines_will(mosquitto):
    class Buggy(Toy):
        def on_message(self, topic, payload, retained):
            raise KeyError(topic)

    watcher, first = Toy("status"), Toy(will=Publish("status", b"first"))
    second = Buggy("t", will=Publish("status", b"second"))
    async with running(mosquitto.url, watcher), running(mosquitto.url, first, second) as task:
        watcher.do(Publish("t", b""))
        with pytest.raises(KeyError):
            await task
        await until(lambda: watcher.messages)
    assert watcher.messages == [("status", b"first", False)]
    assert "will" in second.events


DAEMON = """
import sys, threading
from fedbus_broker.shell.shell import run_daemon
from fedbus_core.machine.machine import Work
from tests.broker.toys import Toy, shell_for

class Hung(Toy):
    def on_start(self):
        self.effects.append(Work(threading.Event().wait, print, print))
    def on_connect(self):
        print("up", file=sys.stderr, flush=True)

toy = Hung()
run_daemon(shell_for(sys.argv[1], toy))
print(toy.events[-1], file=sys.stderr)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_a_daemon_whose_work_hangs(mosquitto, number):
    command = [sys.executable, "-c", DAEMON, mosquitto.url]
    with child(command, stderr=subprocess.PIPE, cwd=Path(__file__).parents[3]) as daemon:
        assert daemon.stderr.readline() == b"up\n"
        daemon.send_signal(number)
        assert daemon.stderr.read() == b"stop\n"
        assert daemon.wait() == 0
