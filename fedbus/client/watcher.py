"""What is told of a job as it runs. This one shows nothing."""

from fedbus_core.messages.control import Summary


class Watcher:
    def note(self, text: str) -> None:
        """Something for a person to read, once."""

    def start(self, devices: int, servers: int, broker: str, tensors: str) -> None:
        """A run has all that it needs, and sets out."""

    def begin(self, name: str, rounds: int) -> None:
        """The job has been submitted."""

    def line(self, line: Summary) -> None:
        """A round has ended."""

    def waiting(self, what: str | None) -> None:
        """Called again and again, with what the job waits for at that moment."""
