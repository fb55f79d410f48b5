"""Times no-op rounds of Fedbus on Mosquitto, laid out as flower_fleet.py lays out Flower's.

python -m benchmarks.fedbus_rounds PARAMS DEVICES ROUNDS [--tls]
"""

import argparse
import json

from benchmarks.bench_fleet import NOOP, bench_fleet, median_round, peak_mib


def measure(params, devices, rounds, *, tensors=10, job=None, **options):
    with bench_fleet(**options) as fleet:
        fleet.agent("d0", "--trainer", NOOP, "--threads", 1)
        middle = (devices + 1) // 2
        fleet.swarm(1, middle)
        fleet.swarm(middle, devices)
        history, cpu = fleet.run_job(
            params, rounds, devices, tensors=tensors, job=job, fraction=1.0
        )
        assert [line["updates"] for line in history] == [devices] * rounds, "updates were lost"
        return {
            "seconds": median_round(history),
            "cpu": {name: round(seconds, 5) for name, seconds in cpu.items()},
            "mib": {name: round(peak_mib(pid)) for name, pid in fleet.pids.items()},
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("params", "devices", "rounds"):
        parser.add_argument(name, type=int)
    parser.add_argument("--tls", action="store_true", help="on a fleet from `fedbus fleet init`")
    print(json.dumps(measure(**vars(parser.parse_args()))))
