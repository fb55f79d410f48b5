"""A run's results never replace an earlier run's."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from fedbus import FedbusError
from fedbus.runner.results import making_room, output_paths
from fedbus_core.settings.job import Job

JOB = Job(rounds=1, model={"file": "start.onnx"})
NAMES = "history.jsonl", "weights.npz", "model.onnx", "report.html"


def finish(out, text):
    paths = output_paths(out, JOB, ())
    with making_room(paths) as earlier:
        for path in paths.values():
            path.write_text(text)
    return earlier


def files_in(out):
    return {str(p.relative_to(out)): p.read_text() for p in out.rglob("*") if p.is_file()}


def test_each_earlier_run_keeps_its_files_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")

    moved = [finish(tmp_path, text) for text in "abc"]

    assert moved == [None, tmp_path / "earlier/1", tmp_path / "earlier/2"]
    places = {"earlier/1/": "a", "earlier/2/": "b", "": "c"}
    results = {place + name: text for place, text in places.items() for name in NAMES}
    assert files_in(tmp_path) == results | {"notes.txt": "mine"}


def test_numbers_go_on_from_the_highest(tmp_path):
    for name in "9", "10", "best":
        (tmp_path / "earlier" / name).mkdir(parents=True)
    finish(tmp_path, "a")
    assert finish(tmp_path, "b") == tmp_path / "earlier/11"


def test_runs_that_end_together_both_keep_their_model(tmp_path):
    with ThreadPoolExecutor() as pool, making_room(paths := output_paths(tmp_path, JOB, ())):
        wait([pool.submit(finish, tmp_path, "second")], timeout=0.2)
        paths["model"].write_text("first")

    found = files_in(tmp_path)
    assert (found["earlier/1/model.onnx"], found["model.onnx"]) == ("first", "second")


def test_a_file_in_the_way_is_refused_before_the_run(tmp_path):
    (tmp_path / "earlier").touch()
    with pytest.raises(FedbusError, match="earlier is a file"):
        output_paths(tmp_path, JOB, ())
