"""Devices behind a link of 1 Mbit/s each way, a 300 ms round trip, and a cut every 20 s.

python -m benchmarks.bad_link [large] [accuracy]
"""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks.bench_fleet import bench_fleet, table
from benchmarks.flower_fleet import FlowerFleet
from benchmarks.race import reach_goal, whole_lines, write_job
from tests.end_to_end.harness import wait_for
from tests.proxy import Proxy

RATE = 125_000
LINK = {"rate": RATE, "delay": 0.15, "cut_every": 20}
PARAMS = 1_250_000
PRESET = '\n[compression]\nupload = "topk"\ndownload = "int8"\n'
FLOWER_SECONDS = 200


def large():
    """One round of a 5 MB model: two devices behind the link, and four beside the broker."""
    with bench_fleet() as fleet, Proxy(fleet.url, **LINK) as link:
        fleet.swarm(0, 2, url=link.url)
        fleet.swarm(2, 6)
        fast = []

        def watch(state):
            if state.step and state.step.round and state.step.round.updates >= 4 and not fast:
                fast.append(state.step.round.elapsed)

        [line], _ = fleet.run_job(PARAMS, 1, 6, on_state=watch)
        assert line["updates"] == 6
    used = 2 * 4 * PARAMS / RATE / line["seconds"]
    rows = [
        {
            "5 MB model": "Fedbus",
            "Round, s": f"{line['seconds']:.0f}",
            "Link used": f"{used:.0%}",
        }
    ]
    rows[0]["Fast devices done, s"] = fast[0]
    with FlowerFleet("rounds.py") as flower:
        flower.start("server", "server", flower.port, PARAMS, 2, 100, flower.log)
        flower.wait_for_server()
        with Proxy(f"grpc://127.0.0.1:{flower.port}", **LINK) as link:
            flower.start("clients", "clients", link.port, 2)
            end = time.monotonic() + FLOWER_SECONDS
            wait_for(
                lambda: any(n["updates"] for n in flower.lines()) or time.monotonic() > end, 999
            )
        updates = sum(line["updates"] for line in flower.lines())
    result = f"{updates} updates in {FLOWER_SECONDS} s"
    table([*rows, dict(zip(rows[0], ("Flower", result, "", ""), strict=True))])


def row(name, began, ended, rounds, link):
    return {
        "To 85%": name,
        "Seconds": f"{ended - began:.0f}",
        "Rounds": rounds,
        "MB up": f"{link.bytes_up / 1e6:.2f}",
        "MB down": f"{link.bytes_down / 1e6:.2f}",
    }


def accuracy():
    """The demo's job, with all ten watches behind the link. Bytes are counted on the wire."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        job, data = write_job(Path(folder))
        for name, more in (("Fedbus", ""), ("Fedbus, preset", PRESET)):
            job.write_text(job.read_text() + more)
            began = time.time()
            with bench_fleet() as fleet, Proxy(fleet.url, **LINK) as link:
                for file in sorted(data.iterdir()):
                    fleet.agent(file.stem, "--data", file, "--broker", link.url)
                submit = fleet.start("submit", "submit", job, "--wait", "--json")
                rows.append(row(name, began, *reach_goal(lambda s=submit: whole_lines(s)), link))
        began = time.time()
        with (
            FlowerFleet("watches.py") as flower,
            Proxy(f"grpc://127.0.0.1:{flower.port}", **LINK) as link,
        ):
            flower.start("server", "server", flower.port, folder, flower.log)
            flower.start("clients", "clients", link.port, folder)
            rows.append(row("Flower with PyTorch", began, *reach_goal(flower.lines), link))
    table(rows)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("large", "accuracy"):
        {"large": large, "accuracy": accuracy}[name]()
