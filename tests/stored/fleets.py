"""Starts the pinned fleets' daemons in the same way when they are archived and when they resume."""

from tests.end_to_end.harness import Fleet, json_lines, wait_for
from tests.stored.trainer import TRAINER

PUMPS = ("pump-1", "pump-2", "pump-3")
SITS_OUT = ("--only-if", "false")  # the agent is online and takes releases, but never trains


class PlainFleet(Fleet):
    def __init__(self, folder, url, **variables):
        super().__init__(folder, url, **variables)
        self.notes, self.answers = self.folder / "notes", self.folder / "answers"
        self.notes.mkdir(parents=True)
        self.own_trainer = ("--trainer", TRAINER, "--data", self.notes)

    def __exit__(self, *error):
        print(self.logs())
        super().__exit__(*error)

    def pump(self, id, *options):
        return self.agent(id, *self.own_trainer, *options)

    def ask(self, *arguments):
        return json_lines(self.command(*arguments, "--json").stdout)


class FleetWithKits(PlainFleet):
    """Its fleet folder is `fleet`, and commands use the operator's kit."""

    def __init__(self, folder):
        super().__init__(folder, "")
        self.variables = {"FEDBUS_KIT": "fleet/kits/operator"}

    def member(self, role, name, kit, *options):
        state = f"state/{name}"
        return self.start(name, role, "--kit", f"fleet/kits/{kit}", "--state", state, *options)

    def start_hub(self):
        serve = self.start("serve", "fleet", "serve", "fleet")
        wait_for(lambda: '"connected"' in serve.log or not serve.alive)
        assert serve.alive, serve.log
        self.member("coordinator", "coordinator-1", "coordinator-1")
        for server in ("server-1", "server-2"):
            self.member("server", server, server)

    def start_pumps(self, *options):
        """None has an --id: two keep theirs in their state folders, and one has a named kit."""
        options += ("--tag", "line")
        self.member("agent", "pump-1", "batch", "--daily-bytes", "100MB", *options)
        self.member("agent", "pump-2", "batch", *options)
        self.member("agent", "pump-3", "pump-3", *options)
