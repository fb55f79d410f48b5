"""Real daemons in child processes, and the command that talks to them."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from fedbus_broker.local.child_process import child

FEDBUS = [sys.executable, "-m", "fedbus"]
SECONDS = 90  # for anything at all, on a busy machine


def wait_for(condition, seconds=SECONDS):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {condition.__code__}"
        time.sleep(0.02)
    return value


def environment(folder, **more):
    """Keeps a test away from the user's own settings, state and temporary files."""
    (temporary := Path(folder, "tmp")).mkdir(parents=True, exist_ok=True)
    own = {k: v for k, v in os.environ.items() if not k.startswith(("FEDBUS_", "STATE_DIR"))}
    return own | {"XDG_STATE_HOME": str(Path(folder, "state")), "TMPDIR": str(temporary)} | more


def fedbus(folder, *arguments, status=0, **variables):
    """Runs a command in `folder` to its end, and checks its exit status unless that is None."""
    done = subprocess.run(
        [*FEDBUS, *map(str, arguments)],
        cwd=folder,
        env=environment(folder, **variables),
        capture_output=True,
        text=True,
        timeout=SECONDS,
    )
    assert status in (None, done.returncode), f"{arguments}: {done.returncode}\n{done.stderr}"
    return done


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


class Process:
    """A command in the background. It can be started again after it has ended."""

    def __init__(self, fleet, name, arguments):
        self.name, self.state = name, fleet.folder / "state" / name
        self._fleet, self._arguments = fleet, [*map(str, arguments)]
        self._out, self._log = fleet.folder / f"{name}.out", fleet.folder / f"{name}.log"

    def start(self):
        fleet = self._fleet
        with self._out.open("ab") as out, self._log.open("ab") as log:
            command, env = [*FEDBUS, *self._arguments], environment(fleet.folder, **fleet.variables)
            process = child(command, cwd=fleet.folder, env=env, stdout=out, stderr=log)
            self.process = fleet.running.enter_context(process)
        return self

    @property
    def alive(self):
        return self.process.poll() is None

    @property
    def output(self):
        return self._out.read_text()

    @property
    def log(self):
        return self._log.read_text()

    def wait(self):
        return self.process.wait(SECONDS)

    def send(self, number):
        self.process.send_signal(number)

    def stop(self):
        """Returns the exit status."""
        self.send(signal.SIGTERM)
        return self.wait()

    def kill(self):
        self.send(signal.SIGKILL)
        self.wait()


class Fleet:
    """A context manager that kills what it has started. Logs and state folders are in `folder`.

    `variables` reach every process, as in FEDBUS_KEEPALIVE="1".
    """

    def __init__(self, folder, url, **variables):
        self.folder, self.url = Path(folder), url
        self.variables = {"FEDBUS_BROKER": url} | variables
        self.processes = {}
        self.running = ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            process.kill()
        self.running.close()

    def __getitem__(self, name):
        return self.processes[name]

    def start(self, name, *arguments):
        self.processes[name] = Process(self, name, arguments).start()
        return self.processes[name]

    def daemon(self, role, id, *options):
        return self.start(id, role, "--id", id, "--state", self.folder / "state" / id, *options)

    def coordinator(self, id, *options):
        return self.daemon("coordinator", id, *options)

    def server(self, id, *options):
        return self.daemon("server", id, *options)

    def agent(self, id, *options):
        return self.daemon("agent", id, *options)

    def command(self, *arguments, status=0):
        return fedbus(self.folder, *arguments, status=status, **self.variables)

    def status(self):
        for process in self.processes.values():
            assert process.alive or "Traceback" not in process.log, process.log
        (status,) = json_lines(self.command("status", "--json").stdout)
        return status

    def history(self):
        return json_lines(self.command("history", "--json").stdout)

    def until(self, condition):
        """The first status, from a live leader, that meets the condition."""
        return wait_for(lambda: (s := self.status())["leader"] and condition(s) and s)

    def gathered(self, servers, devices):
        return self.until(lambda s: (len(s["servers"]), s["devices_online"]) == (servers, devices))

    def finished(self):
        return self.until(lambda status: status["phase"] == "finished")

    def logs(self):
        return "\n".join(f"--- {name}\n{p.log[-3000:]}" for name, p in self.processes.items())
