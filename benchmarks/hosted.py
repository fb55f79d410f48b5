"""Rounds on a broker that reorders, or has AWS IoT Core's limits: `python -m benchmarks.hosted`.

Every connection goes through the proxy of tests/hosted.py. There is one server.
"""

import sys

from benchmarks.bench_fleet import bench_fleet, median_round, table
from fedbus_broker.local.start import local_broker
from tests.hosted import AWS, Hosted, Quirks

ROUNDS = 6
# What a server must send to each device in a round: an invitation, the model and a receipt.
MESSAGES = 3
AWS_OPTIONS = {
    "FEDBUS_MAX_MESSAGES": "100",
    "FEDBUS_MAX_THROUGHPUT": "500KB",
}  # found by the host's name there


def measure(quirks, size, devices, rounds=ROUNDS, **variables):
    with (
        local_broker() as broker,
        Hosted(broker.url, quirks) as proxy,
        bench_fleet(url=proxy.url, **variables) as fleet,
    ):
        fleet.swarm(0, devices, state=False)
        history, _ = fleet.run_job(
            size // 4, rounds, devices, on_state=lambda _: None, devices=devices
        )
    assert [line["updates"] for line in history] == [devices] * rounds, history
    return history, proxy


def reordering(size, devices):
    """Both go through the proxy, so only the order differs."""
    runs = [measure(quirks, size, devices) for quirks in (Quirks(), Quirks(jitter=0.001))]
    seconds, reordered = (median_round(history) for history, _ in runs)
    moved, more = (proxy.passed.total() for _, proxy in runs)
    return {
        "Model x devices": f"{size / 1e6:g} MB x {devices}",
        "A round in order, s": f"{seconds:.2f}",
        "Reordered by 1 ms": f"{reordered:.2f}",
        "Times the bytes": f"{more / moved:.2f}",
    }


def limited(size, devices):
    history, proxy = measure(AWS, size, devices, 4, **AWS_OPTIONS)
    seconds = median_round(history)
    least = max(MESSAGES * devices / AWS.messages, size * devices / AWS.rate)
    return {
        "Model x devices": f"{size / 1e3:g} KB x {devices}",
        "What the limits allow, s": f"{least:.1f}",
        "A round, s": f"{seconds:.1f}",
        "Times that": f"{seconds / least:.2f}",
        "The first round, s": f"{history[0]['seconds']:.1f}",
        "Messages dropped": proxy.dropped.total(),
    }


if __name__ == "__main__":
    which = sys.argv[1:] or ("order", "limits")
    if "order" in which:
        table([reordering(size, devices) for size, devices in [(10**7, 10), (10**6, 30)]])
    if "limits" in which:
        table([limited(size, 150) for size in (4000, 20_000, 100_000)])
