"""Times each feature as a command and from Python, on a small input and on a large one.

The usual size is taken to be 10,000 rows, on ten devices. The large input is ten times that in
both, and the small one has a fifth of the rows. A command's time includes its start-up. Each
figure is one run, and each result is checked.
"""

import argparse
import json
import re
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fedbus
from benchmarks.bench_fleet import bench_fleet, table
from benchmarks.plant_log import ENDINGS, PUMPS, TARGET, write_log
from tests.end_to_end import harness

WINDOW = 32
WINDOWS = "--window", WINDOW, "--series", "pump", "--time", "time"
TREES = "--template", "trees"
MODELS = {"a network": (), "trees": TREES, "windows": WINDOWS, "trees on windows": TREES + WINDOWS}
harness.SECONDS = 600


class Size(NamedTuple):
    rows: int
    devices: int
    released_to: int  # devices


SIZES = {"Small": Size(2000, 10, 100), "Large": Size(100_000, 100, 10_000)}


def timed(action, *arguments, **options):
    """Its seconds, and its result."""
    began = time.monotonic()
    result = action(*arguments, **options)
    return time.monotonic() - began, result


def init(folder, name, data, *options):
    """Writes a job into the subfolder `name`, and returns the seconds. Arrays get only trees."""
    options += TREES if data.suffix == ".npz" else ("--target", TARGET)
    return timed(harness.fedbus, folder, "init", name, "--data", data, *options)[0]


def shorten(job_file, *tables, rounds=None):
    """Cuts the job to `rounds`, or to a quarter of those that `init` chose, and adds tables."""
    text, cuts = re.subn(
        r"(?m)(?<=^rounds = )\d+", lambda n: str(rounds or int(n[0]) // 4), job_file.read_text()
    )
    assert cuts == 1, text
    job_file.write_text("\n".join([text, *tables, ""]))
    return job_file


def trained_model(folder, name, sample, *options):
    init(folder, name, sample, *options)
    job = shorten(folder / name / "job.toml")
    return fedbus.run(job, data=sample, devices=5, out=folder / name / "out").paths["model"]


def predict(folder, model, data):
    command, done = timed(harness.fedbus, folder, "predict", model, "--data", data, "--json")
    python, predictions = timed(fedbus.predict, model, data)
    assert harness.json_lines(done.stdout) == predictions
    return command, python, len(predictions)


def one_file(folder, size):
    """`init --data` and `predict`."""
    for ending in ".csv", ".npz":
        write_log(folder / f"sample{ending}", 4000, seed=1)
    models = {n: trained_model(folder, n, folder / "sample.csv", *o) for n, o in MODELS.items()}
    models[".npz"] = trained_model(folder, "arrays", folder / "sample.npz")
    for format, ending in ENDINGS.items():
        write_log(log := folder / f"log{ending}", size.rows)
        yield f"`init`, {format}", init(folder, f"init{ending}", log), None
        *seconds, count = predict(folder, models.get(format, models["a network"]), log)
        assert count > 0.95 * size.rows, count
        yield f"`predict`, {format}", *seconds
    for name, options in list(MODELS.items())[1:]:
        yield f"`init`, {name}", init(folder, f"init {name}", folder / "log.csv", *options), None
        *seconds, count = predict(folder, models[name], folder / "log.csv")
        assert count >= size.rows // (PUMPS * WINDOW), count
        yield f"`predict`, {name}", *seconds


def runs(folder, size):
    """`run`, which divides one CSV file among the devices."""
    write_log(log := folder / "log.csv", size.rows)
    jobs = {
        "a network": ((), (), 5),
        "`[secure]`": ((), ("[secure]",), 5),
        "trees": (TREES, (), 20),
    }
    for name, (options, tables, rounds) in jobs.items():
        init(folder, name, log, *options)
        job = shorten(folder / name / "job.toml", *tables, rounds=rounds)
        run = "run", job, "--data", log, "--devices", size.devices
        command, _ = timed(harness.fedbus, folder, *run)
        python, result = timed(fedbus.run, job, data=log, devices=size.devices)
        assert result.metrics["accuracy"] > 0.5, result.metrics
        yield f"`run`, {rounds} rounds, {name}", command, python


def queries(folder, size):
    """What is asked of a fleet whose devices each have a CSV file."""
    (data := folder / "data").mkdir()
    for number in range(size.devices):
        write_log(data / f"d{number}.csv", size.rows // size.devices, seed=number)
    init(folder, "network", data, "--exclude", "time")
    with bench_fleet(2) as fleet:
        for first, end in (0, size.devices // 2), (size.devices // 2, size.devices):
            fleet.swarm(first, end, trainer="", SWARM_DATA=str(data))
        fleet.gathered(2, size.devices)
        client, job = fedbus.connect(fleet.url), folder / "network" / "job.toml"

        def both(command, call):
            typed, done = timed(fleet.command, *command, "--json")
            called, result = timed(call)
            return typed, called, [json.loads(done.stdout), result]

        for name, plain in {"`stats`": [], "`stats --plain`": ["--plain"]}.items():
            *seconds, results = both(["stats", *plain], partial(client.stats, plain=bool(plain)))
            assert [stats["rows"] for stats in results] == [size.rows] * 2
            yield name, *seconds
        *seconds, results = both(["evaluate", job], partial(client.evaluate, job))
        assert [len(scores["devices"]) for scores in results] == [size.devices] * 2
        yield "`evaluate`", *seconds
        command, _ = timed(fleet.command, "init", "typed", "--from-fleet", "--target", TARGET)
        python, _ = timed(client.init, fleet.folder / "called", target=TARGET)
        assert all((fleet.folder / name / "job.toml").exists() for name in ("typed", "called"))
        yield "`init --from-fleet`", command, python


def release(folder, size):
    """From the call until the fleet says that every device holds a model of 100 KB.

    Each time that it is asked, it lists all devices, and that counts towards the time.
    """
    devices = size.released_to
    np.savez(folder / "w.npz", w=np.zeros(25_000, np.float32))
    job = {"rounds": 2, "model": {"file": str(folder / "w.npz")}, "release": {"when": "never"}}
    with bench_fleet() as fleet:
        for first, end in (0, devices // 2), (devices // 2, devices):
            fleet.swarm(first, end, state=False)
        fleet.gathered(1, devices)
        client = fedbus.connect(fleet.url)
        client.submit(job, wait=True)

        def delivered(round, begin):
            begin()
            while [(r["round"], len(r["devices"])) for r in client.releases()] != [
                (round, devices)
            ]:
                assert time.monotonic() < deadline, "some devices never got the release"
                time.sleep(0.25)

        deadline = time.monotonic() + harness.SECONDS
        command, _ = timed(delivered, 1, lambda: fleet.command("release", "--round", 1))
        python, _ = timed(delivered, 2, lambda: client.release(round=2))
        yield "`release`, until all hold it", command, python


PARTS = {"files": one_file, "runs": runs, "queries": queries, "release": release}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="may be repeated")
    parser.add_argument("--size", nargs=3, type=int, metavar=Size._fields, help="in place of both")
    options, rows = parser.parse_args(), {}
    warnings.filterwarnings("ignore", module=__name__)  # `predict` tells of the rows with gaps
    for title, size in ({"Given": Size(*options.size)} if options.size else SIZES).items():
        print(f"{title}: {size.rows:,} rows, {size.devices:,} devices, a release to {size[2]:,}.")
        for part in options.only or PARTS:
            with tempfile.TemporaryDirectory() as folder:
                for name, *times in PARTS[part](Path(folder), size):
                    row = rows.setdefault(name, {"Seconds": name})
                    for way, seconds in zip(("command", "Python"), times, strict=True):
                        row[f"{title}, {way}"] = "" if seconds is None else f"{seconds:.2f}"
    print()
    table(list(rows.values()))


if __name__ == "__main__":
    main()
