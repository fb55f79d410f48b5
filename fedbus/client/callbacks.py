"""What is told of a job as it runs. This one shows nothing."""

from contextlib import AbstractAsyncContextManager, nullcontext

from fedbus.client.client import Client
from fedbus.client.connection import ConnectionOptions
from fedbus_core.protocol.control import Summary


class Watcher:
    def note(self, text: str) -> None:
        """Something for a person to read, once."""

    def start(self, devices: int, servers: int, broker: str, tensors: str) -> None:
        """A run has all that it needs, and sets out."""

    def beside(self, connection: ConnectionOptions) -> AbstractAsyncContextManager[None]:
        """Entered on the run's event loop, for as long as its fleet is up."""
        return nullcontext()

    def begin(self, client: Client, rounds: int) -> None:
        """The job has been submitted, and this client follows it."""

    def line(self, line: Summary) -> None:
        """A round has ended."""

    def end(self) -> None:
        """The job is over, and its client is about to close."""

    def waiting(self, what: str | None) -> None:
        """Called again and again, with what the job waits for at that moment."""
