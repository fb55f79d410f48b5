"""Times each command as a user types it, start-up included, on small and large inputs."""

import statistics
import tempfile
import time

import numpy as np

import fedbus
from benchmarks.bench_fleet import NOOP, bench_fleet, median_round, peak_mib, table
from benchmarks.fedbus_rounds import measure
from tests.end_to_end import harness

CASES = {  # tensors, parameters in each, rounds
    "100 KB": (10, 2500, 3),
    "2,000 tiny tensors": (2000, 8, 3),
    "500 MB": (10, 12_500_000, 3),
    "10,000 rounds": (1, 8, 10_000),
}
harness.SECONDS = 600


def seconds(action, repeats=1):
    def once():
        began = time.monotonic()
        action()
        return time.monotonic() - began

    return f"{statistics.median(once() for _ in range(repeats)):.2f}"


def write_job(folder, tensors, params, rounds):
    np.savez(folder / "w.npz", **{f"t{n}": np.zeros(params, np.float32) for n in range(tensors)})
    (folder / "job.toml").write_text(f'rounds = {rounds}\nmodel.file = "w.npz"\n')


def case(tensors, params, rounds):
    with bench_fleet() as fleet:
        write_job(fleet.folder, tensors, params, rounds)
        for id in ("d0", "d1"):
            fleet.agent(id, "--trainer", NOOP)
        fleet.gathered(1, 2)
        time.sleep(2)  # for the number of devices to settle
        times = {"submit": seconds(lambda: fleet.command("submit", "job.toml"))}
        harness.wait_for(lambda: time.sleep(0.5) or fleet.status()["phase"] == "finished", 600)
        times["a round"] = f"{median_round(fleet.history()):.3f}"
        time.sleep(1 + tensors * params / 1e7)  # for the devices to store the release
        for line in ("status", "history", "history --csv", "devices", "export out.npz", "release"):
            times[line] = seconds(lambda line=line: fleet.command(*line.split()), 3)
        times["server's peak, MiB"] = round(peak_mib(fleet.pids["server0"]))
        run = ("run", "job.toml", "--trainer", NOOP, "--devices", 2, "--json")
        times["run"] = seconds(lambda: harness.fedbus(fleet.folder, *run))
        job = fleet.folder / "job.toml"
        times["fedbus.run()"] = seconds(lambda: fedbus.run(job, trainer=NOOP, devices=2))
    return times


def main():
    with tempfile.TemporaryDirectory() as folder:
        print("fedbus --help:", seconds(lambda: harness.fedbus(folder, "--help"), 5), "s\n")
    times = {name: case(*sizes) for name, sizes in CASES.items()}
    table(
        [{"Seconds": row} | {name: times[name][row] for name in CASES} for row in times["100 KB"]]
    )
    rows = []
    for name, sizes in {"100 KB x 10": (25_000, 10, 100), "10 MB x 10": (2_500_000, 10, 8)}.items():
        brokers = {
            "Mosquitto": measure(*sizes)["seconds"],
            "Mutual TLS": measure(*sizes, tls=True)["seconds"],
            "Embedded": measure(*sizes, embedded=True)["seconds"],
        }
        rows.append({"Seconds a round": name} | {k: f"{v:.3f}" for k, v in brokers.items()})
    table(rows)


if __name__ == "__main__":
    main()
