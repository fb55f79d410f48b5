"""A user's mistake gets a line or two, exit status 2 and no traceback."""

import shlex
import subprocess
import sys

import pytest

from fedbus_broker.local.start import free_port
from tests.end_to_end import toy
from tests.end_to_end.harness import FEDBUS, environment, fedbus, json_lines

MISTAKES = {
    "stauts": "Did you mean 'stats', 'status'",
    "status --jsno": "--json",
    "submit": "JOB.toml",
    "submit nowhere.toml": "nowhere.toml: No such file",
    "submit typo.toml": "Did you mean rounds?",
    "submit job.toml --timeout 0.2": "connection refused",
    "status": "Check --broker",
    "status --broker localhost": "must begin with mqtt://",
    "status --fleet a/b": "the name of a fleet",
    "status --config options.toml": "Did you mean keepalive?",
    "history --json --csv": "Give one",
    "agent": "--data PATH or --trainer",
    "agent --data nowhere": "There is no",
    "agent --trainer nowhere.py:train": "no trainer file",
    "server --id ../up": "cannot be an --id",
    "server --state job.toml": "Cannot use",
    "server --log-level loud": "one of debug",
    "run job.toml": "needs your own trainer",
    "run job.toml --trainer TOY": "connection refused",
    "run job.toml --trainer TOY --servers 0": "Give 1 to",
    "run job.toml --trainer TOY --test nowhere": "--test",
    "run job.toml --trainer TOY --out job.toml/out": "Cannot write in",
    "run job.toml --trainer TOY --data .": "would be read as data",
    "run again/job.toml --trainer TOY --out again": "overwrite this run's input",
}


@pytest.mark.parametrize(
    "command", ["run job.toml", "evaluate job.toml --data .", "stats --data ."]
)
def test_a_local_fleet_ignores_the_kit_in_a_variable_but_not_one_that_is_typed(tmp_path, command):
    words = command.split()
    assert "no-kit" not in fedbus(tmp_path, *words, status=2, FEDBUS_KIT="no-kit").stderr
    assert "no-kit" in fedbus(tmp_path, *words, "--kit", "no-kit", status=2).stderr


@pytest.mark.parametrize(("command", "cause"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_is_named(tmp_path, command, cause):
    toy.write_job(tmp_path, 1)
    (tmp_path / "typo.toml").write_text('runds = 3\nmodel.file = "w.npz"')
    (tmp_path / "options.toml").write_text("keep_alive = 3")
    (tmp_path / "again").mkdir()
    (tmp_path / "again/job.toml").write_text('rounds = 3\nmodel.file = "weights.npz"')
    arguments = [toy.TRAINER if word == "TOY" else word for word in shlex.split(command)]

    done = fedbus(tmp_path, *arguments, status=2, FEDBUS_BROKER=f"mqtt://127.0.0.1:{free_port()}")

    assert cause in done.stderr
    assert len(done.stderr.splitlines()) <= 2


def test_a_run_that_could_never_get_its_devices_does_not_begin(tmp_path):
    job = toy.write_job(tmp_path, 1, devices=100)

    done = fedbus(tmp_path, "run", job, "--trainer", toy.TRAINER, "--devices", 3, status=2)

    assert "needs 50 updates, and can get at most 3" in done.stderr


def test_a_flag_outranks_a_variable_which_outranks_the_config_file(fleet):
    (fleet.folder / "etc").mkdir()
    (fleet.folder / "etc/fedbus.toml").write_text(
        'fleet = "file"\nstate = "here"\ncoordinator = true\nlog-level = "error"\nid = 7'
    )
    fleet.variables |= {"FEDBUS_CONFIG": "etc/fedbus.toml", "FEDBUS_JSON": "1"}
    server = fleet.start("server", "server")

    assert fleet.gathered(1, 0)["leader"] == "7"
    assert (fleet.folder / "etc/here/id").exists()
    assert server.log == ""
    fleet.variables["FEDBUS_FLEET"] = "variable"
    assert json_lines(fleet.command("status").stdout)[0]["fleet"] == "variable"
    assert json_lines(fleet.command("status", "--fleet", "file").stdout)[0]["leader"] == "7"


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [
        ("--help", {"numpy", "rich", "structlog", "paho"}),
        ("status", {"numpy", "rich", "aiohttp", "prometheus_client"}),
        ("agent --data . --state /dev/null", {"onnx", "rich", "torch", "amqtt", "aiohttp"}),
    ],
)
def test_a_command_imports_only_what_it_needs(tmp_path, command, unwanted):
    listing = "atexit.register(lambda: print(*sys.modules, file=open('modules', 'w'), flush=True))"
    script = f"import atexit, sys; {listing}; from fedbus.cli.main import main; main()"
    env = environment(tmp_path, FEDBUS_BROKER=f"mqtt://127.0.0.1:{free_port()}")

    subprocess.run([sys.executable, "-c", script, *command.split()], cwd=tmp_path, env=env)

    modules = set((tmp_path / "modules").read_text().split())
    assert "typer" in modules
    assert not modules & unwanted


def test_a_reader_that_leaves_ends_a_run_quietly(tmp_path):
    command = [*FEDBUS, "run", toy.write_job(tmp_path, 100_000), "--trainer", toy.TRAINER, "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, env=environment(tmp_path), **pipes) as run:
        assert json_lines(run.stdout.readline())[0]["round"] == 1
        run.stdout.close()
        errors = run.stderr.read()

    assert b"Error" not in errors
    assert list((tmp_path / "tmp").iterdir()) == []


def test_an_empty_path_in_the_settings_file_is_not_taken_for_its_folder(tmp_path):
    (tmp_path / "agent.toml").write_text('data = ""\n')
    assert "data is empty" in fedbus(tmp_path, "agent", "--config", "agent.toml", status=2).stderr
