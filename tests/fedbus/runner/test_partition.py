import csv
import re

import numpy as np
import pytest

from fedbus import FedbusError
from fedbus.job.file import job_from
from fedbus.runner.job_from_data import complete_job
from fedbus.runner.partition.devices import device_data, passed_over
from fedbus_core.limits import ID_PATTERN
from fedbus_edge_client.data.arrays import load_data
from fedbus_edge_client.data.source import DataSource
from tests.edge_client.data.logs import write


def job(seed=0, loss="cross_entropy", **data):
    model = {"file": "m.onnx", "loss": loss}
    return job_from({"rounds": 1, "seed": seed, "model": model, "data": {"target": "label"} | data})


def pooled(folder, site=lambda n: f"Site {n % 3}"):
    rows = "".join(f"{n},{site(n)},c{n % 10}\n" for n in range(2000))
    (folder / "all.csv").write_text("Exported today\nn,site,label\n" + rows)
    return folder / "all.csv"


def split(data, how, devices=None, scratch="parts", **settings):
    scratch = data.parent / scratch
    return device_data(data, devices=devices, split=how, job=job(**settings), scratch=scratch)


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize("how", ["iid", "shards", "dirichlet:0.001", "by:site"])
def test_every_row_goes_to_one_device_with_all_its_columns(tmp_path, how):
    parts = [rows(path) for path in split(pooled(tmp_path), how).values()]
    assert len(parts) == (3 if how == "by:site" else 10) and all(parts)
    assert sorted(int(row["n"]) for part in parts for row in part) == list(range(2000))
    assert list(parts[0][0]) == ["n", "site", "label"]


@pytest.mark.parametrize(
    ("how", "low", "high"),
    [("iid", 0, 0.2), ("shards", 0.5, 1), ("dirichlet:0.05", 0.45, 1), ("dirichlet:100", 0, 0.2)],
)
def test_split_skews_labels_as_far_as_it_says(tmp_path, how, low, high):
    labels = [[row["label"] for row in rows(p)] for p in split(pooled(tmp_path), how).values()]
    commonest = np.mean([max(map(own.count, own)) / len(own) for own in labels])
    assert low <= commonest <= high


def test_split_repeats_from_the_seed(tmp_path):
    first = [
        rows(split(pooled(tmp_path), "iid", scratch=name, seed=seed)["device-01"])
        for name, seed in (("a", 1), ("b", 1), ("c", 2))
    ]
    assert first[0] == first[1] != first[2]


@pytest.mark.parametrize("how", ["iid", "shards", "dirichlet:1", "by:site"])
def test_no_window_spans_a_gap(tmp_path, how):
    data = pooled(tmp_path, site=lambda n: n // 100 % 4)
    series = {"features": ["n"], "classes": [f"c{n}" for n in range(10)], "window": 7, "stride": 1}
    for path in split(data, how, devices=4, **series).values():
        x, _ = load_data(path, job(**series).data)
        assert len(x) and (np.diff(x[:, 0]) == 1).all()


def test_devices_that_take_turns_in_one_log_keep_their_series(tmp_path):
    paths = split(pooled(tmp_path), "by:site", window=7)
    (only,) = paths["Site-1"].iterdir()
    assert [int(row["n"]) for row in rows(only)] == list(range(1, 2000, 3))


@pytest.mark.parametrize("ending", ["csv", "jsonl.gz", "db"])
def test_machines_that_take_turns_are_dealt_in_whole_stretches(tmp_path, ending):
    lines = [(n // 8, n % 8, n % 8 * 1000 + n // 8, f"c{n % 2}") for n in range(1600)]
    data = write(tmp_path / f"all.{ending}", ["at", "unit", "n", "label"], lines)
    series = {"features": ["n"], "classes": ["c0", "c1"], "time": "at", "series": "unit"}
    series |= {"window": 5, "stride": 1, "holdout": 0}
    parts = [load_data(path, series).x for path in split(data, "iid", 4, **series).values()]
    assert (np.diff(np.concatenate(parts)[:, 0]) == 1).all() and sum(map(len, parts)) > 1400


def test_times_with_decimal_commas_are_dealt_in_order(tmp_path):
    lines = [f"{n / 2:g};{n};c0\n".replace(".", ",") for n in range(400)]
    (data := tmp_path / "all.csv").write_text("at;n;label\n" + "".join(lines))
    for folder in split(data, "iid", 2, time="at", interval=0.5, window=4).values():
        for path in folder.iterdir():
            counts = [int(line.split(";")[1]) for line in path.read_text().splitlines()[1:]]
            assert (np.diff(counts) == 1).all()


def test_damaged_line_stays_damaged_so_that_its_device_counts_it(tmp_path):
    (data := pooled(tmp_path)).write_text(data.read_text().replace("c4\n105,", "c4105,"))
    keys = job(features=["n"], classes=[f"c{n}" for n in range(10)]).data
    skipped = [DataSource(p, keys, None).load().skipped for p in split(data, "by:site").values()]
    assert skipped == [{}, {"bad_row": 1}, {}]


def test_npz_parts_keep_every_array_and_their_held_out_rows(tmp_path):
    n = np.arange(100)
    arrays = {
        "x": n[:80, None],
        "y": n[:80] % 4,
        "x_holdout": n[80:, None],
        "y_holdout": n[80:] % 4,
    }
    np.savez(tmp_path / "all.npz", names=["a", "b"], **arrays)
    parts = [dict(np.load(path)) for path in split(tmp_path / "all.npz", "shards", 2).values()]
    assert sorted(np.concatenate([part["x_holdout"][:, 0] for part in parts])) == list(n[80:])
    for part in parts:
        assert (part["x"][:, 0] % 4 == part["y"]).all() and len(set(part["y"])) == 2
        assert part["names"].tolist() == ["a", "b"]


def test_folder_entries_get_valid_and_distinct_ids(tmp_path):
    for name in "pump 1.csv", "pump-1.csv", "Küche.npz", "工場.csv", ".DS_Store", "README.md":
        (tmp_path / name).touch()
    (tmp_path / "hall.b").mkdir()
    paths = split(tmp_path, "iid")
    assert "'README.md'" in passed_over(tmp_path, job(), None)[0]
    assert sorted(paths) == ["Kuche", "device", "hall.b", "pump-1", "pump-1-2"]
    assert all(re.fullmatch(ID_PATTERN, device) for device in paths)


@pytest.mark.parametrize(
    ("how", "devices", "cause"),
    [
        ("random", 2, "Give iid, shards"),
        ("dirichlet:0", 2, "above 0"),
        ("dirichlet", 2, "above 0"),
        ("by:town", 2, "no column 'town'"),
        ("by:site", 4, "there are 3"),
        ("by:n", None, "2,000 different values"),
        ("iid", 2001, "too few"),
        ("iid", 0, "Give 1 to"),
    ],
)
def test_impossible_split_names_its_cause(tmp_path, how, devices, cause):
    with pytest.raises(FedbusError, match=cause):
        split(pooled(tmp_path), how, devices)


def test_minimal_job_gets_features_and_the_classes_of_all_devices(tmp_path):
    (tmp_path / "a.csv").write_text("time,z,a,note,label\n10:00,1,2,hi,ok\n10:01,1,2,,ok\n")
    (tmp_path / "b.csv").write_text("label,a,z\nOK,1,2\nfault,1,2\n,1,2\nfau")
    (tmp_path / "c.csv").write_text("a,z,label\n1,2,fault\n1,2,fau")
    data = complete_job(job(holdout=0.3), tmp_path).data
    assert (data.features, data.classes, data.holdout) == (("z", "a"), ("fault", "ok"), 0.3)
    assert complete_job(job(features=["a"]), tmp_path).data.features == ("a",)


@pytest.mark.parametrize(
    ("labels", "loss", "classes"),
    [
        ("10 2 1 2.0", "cross_entropy", ("1", "2", "10")),
        ("1.000000e+00 1.200000e+01 01", "cross_entropy", ("1", "12")),
        ("0 2", "cross_entropy", None),
        ("1 2", "mse", None),
        ("1.5 2.5", "cross_entropy", None),
    ],
)
def test_numeric_labels_are_classes_only_where_they_need_a_list(tmp_path, labels, loss, classes):
    (tmp_path / "a.csv").write_text("a,label\n" + "".join(f"1,{n}\n" for n in labels.split()))
    assert complete_job(job(loss=loss), tmp_path / "a.csv").data.classes == classes


def test_own_trainer_may_read_a_csv_that_holds_no_numbers(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nhello,a\nbye,b\n")
    own = job_from({"rounds": 1, "model": {"file": "w.npz"}, "data": {"target": "label"}})
    assert complete_job(own, tmp_path / "a.csv") == own
