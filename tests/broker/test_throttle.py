"""The throttle, on a clock that the test turns."""

import math
from collections import Counter

import pytest

from fedbus_broker.mqtt.quotas import Quotas
from fedbus_broker.shell import throttle as module
from fedbus_core.machine.machine import Publish
from fedbus_core.protocol import wire
from fedbus_core.protocol.topics import Peer, Topics
from fedbus_core.protocol.transfer import Pull

SIZE, DEVICES = 20_000, 500


def moved_in_ten_seconds(monkeypatch, quotas, cap=math.inf):
    """A server has a download and an upload waiting for each device. Returns bytes a second."""
    now, moved, topics = [100.0], Counter(), Topics()

    class Connection:
        def publish(self, topic, payload, retain):
            if len(payload) >= SIZE:
                moved["out"] += len(payload)
            else:
                pull = wire.decode(payload, {"pull": Pull})
                moved["in"] += pull.end - pull.start

    throttle = module.Throttle(topics, quotas, cap)
    monkeypatch.setattr(module, "monotonic", lambda: now[0])
    monkeypatch.setattr(throttle, "_wake", lambda at: None)
    throttle.use(Connection())
    for number in range(DEVICES):
        inbox = topics.inbox(Peer("device", f"d{number}"), "server", "s")
        throttle.publish(Publish(inbox, bytes(SIZE)))
        throttle.publish(Publish(inbox, Pull(name="u", start=0, end=SIZE, chunk=SIZE).encode()))
    for _ in range(1000):
        now[0] += 0.01
        throttle._release()
    return moved["in"] / 10, moved["out"] / 10


def test_a_brokers_limit_is_filled_in_both_directions_at_once(monkeypatch):
    rates = moved_in_ten_seconds(monkeypatch, Quotas(100, 500_000))
    assert rates == pytest.approx((500_000, 500_000), rel=0.03)


@pytest.mark.parametrize("quotas", [Quotas(), Quotas(100, 500_000)])
def test_an_operators_cap_holds_for_both_directions_together(monkeypatch, quotas):
    rates = moved_in_ten_seconds(monkeypatch, quotas, cap=300_000)
    assert sum(rates) == pytest.approx(300_000, rel=0.03)
