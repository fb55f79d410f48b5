"""Many devices, many servers, an idle agent, and a broker restart. All on a 100 KB model.

python -m benchmarks.scale [devices] [servers] [idle]
"""

import asyncio
import json
import subprocess
import sys
import time

from benchmarks.bench_fleet import NOOP, bench_fleet, cpu_seconds, median_round, peak_mib, table
from fedbus.client.client import Client
from fedbus.client.connection import ConnectionOptions
from fedbus_broker.local.child_process import child
from tests.brokers import Mosquitto
from tests.proxy import Proxy

PARAMS = 25_000
PACKET_BYTES = 66  # Ethernet, IP and TCP around each packet


def devices():
    rows = []
    for connected in (1000, 10_000):
        with Mosquitto() as broker, bench_fleet(3, url=broker.url) as fleet:
            fleet.swarm(0, connected // 2, state=False)
            fleet.swarm(connected // 2, connected, state=False)
            history, cpu = fleet.run_job(PARAMS, 60, connected, devices=1000, over_select=1.0)
            assert [line["updates"] for line in history] == [1000] * 60, "updates were lost"
            mib = max(peak_mib(fleet.pids[f"server{number}"]) for number in range(3))
            servers_cpu = sum(cpu[f"server{number}"] for number in range(3))
            rows.append(
                {
                    "Connected, 1,000 a round": f"{connected:,}",
                    "Rounds 2 to 20, s": f"{median_round(history[:20]):.3f}",
                    "Rounds 41 to 60, s": f"{median_round(history[39:]):.3f}",
                    "The servers' CPU for a round, s": f"{servers_cpu:.3f}",
                    "Largest server, MiB": round(mib),
                    "Next full round after a broker restart, s": f"{restart(fleet, broker):.1f}",
                }
            )
    table(rows)


def restart(fleet, broker):
    async def run():
        async with Client(ConnectionOptions(fleet.url), patience=None) as client:
            await client.command("extend", rounds=1000)
            await client.until(lambda: client.state and client.state.round > 62, 120)
            broker.restart()
            began, before = time.monotonic(), client.state.round

            def goes_on():
                job = client.state and client.state.committed.job
                return job and job.round > before and json.loads(job.line)["updates"] == 1000

            assert await client.until(goes_on, 300), client.waiting
            return time.monotonic() - began

    return asyncio.run(run())


def servers():
    rows = []
    for count in (1, 2, 4, 8):
        with bench_fleet(count) as fleet:
            fleet.swarm(0, 500, state=False)
            fleet.swarm(500, 1000, state=False)
            port = fleet.url.rpartition(":")[2]
            topics = ("to/server/+/server/+", "round/+/aggregate/#", "round/+/merged/#")
            command = ["mosquitto_sub", "-h", "127.0.0.1", "-p", port, "-F", "%l %t"]
            command += [part for topic in topics for part in ("-t", f"fedbus/default/{topic}")]
            fleet.gathered(count, 1000)
            with child(
                ["stdbuf", "-oL", *command], stdout=(log := open(fleet.folder / "seen", "w+"))
            ):
                _, cpu = fleet.run_job(PARAMS, 20, 1000, fraction=1.0)
            with log:
                log.seek(0)
                exchanged = sum(int(line.split()[0]) for line in log)
        own = [seconds * 1000 for name, seconds in cpu.items() if name.startswith("server")]
        rows.append(
            {
                "Servers, 1,000 devices": count,
                "Mean CPU of a server in a round, ms": f"{sum(own) / count:.0f}",
                "Exchange in a round, KB": f"{exchanged / 20 / 1000:,.0f}",
            }
        )
    table(rows)


def idle(seconds=180):
    """An agent that the job never invites, while 20 others train a round each second."""
    with bench_fleet() as fleet, Proxy(fleet.url) as link:
        agent = fleet.agent("idle", "--trainer", NOOP, "--broker", link.url).process.pid
        for number in range(20):
            fleet.agent(f"d{number}", "--trainer", NOOP, "--tag", "busy")
        marks = []

        def mark(state):
            if state.phase == "running" and state.round in (5, 5 + seconds):
                used = cpu_seconds(agent), link.bytes_up + link.bytes_down, segments(link.port)
                marks.append((time.monotonic(), *used))

        fleet.run_job(PARAMS, seconds + 6, 21, on_state=mark, tags=["busy"], min_seconds=1)
    elapsed, cpu, data, packets = (b - a for a, b in zip(marks[0], marks[-1], strict=True))
    hourly = 3600 / elapsed / 1000
    row = {"An idle agent, share of a core": f"{cpu / elapsed:.3%}"}
    row["KB an hour"] = f"{data * hourly:.0f}"
    row["With packet headers"] = f"{(data + packets * PACKET_BYTES) * hourly:.0f}"
    table([row])


def segments(port):
    words = subprocess.check_output(["ss", "-tni", "dport", "=", f":{port}"], text=True).split()
    return sum(
        int(word.split(":")[1]) for word in words if word.startswith(("segs_in", "segs_out"))
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("devices", "servers", "idle"):
        {"devices": devices, "servers": servers, "idle": idle}[name]()
