"""A broker on loopback, in a child process: Mosquitto where it is installed, else amqtt."""

import os
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedbus_broker.local.child_process import child
from fedbus_core import limits
from fedbus_core.errors import FedbusError

HOST = "127.0.0.1"
START_SECONDS = 30.0

# Senders wait for credit, so the queues are bounded by the protocol; these bounds are for a
# client that has frozen, and leave room for the retained status of every device.
TUNING = f"""\
set_tcp_nodelay true
max_queued_messages {2 * limits.DEVICES_IN_ROUND}
max_queued_bytes 0
max_packet_size {2 * limits.MESSAGE_BYTES}
sys_interval 0
connection_messages false
"""

# glibc would hand each large message's memory back to the kernel, and fault it in for the next.
MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": str(4 * limits.MIB),
    "MALLOC_TRIM_THRESHOLD_": str(32 * limits.MIB),
}


@dataclass(frozen=True, slots=True)
class LocalBroker:
    port: int
    kind: str  # "Mosquitto" or "embedded amqtt"
    pid: int

    @property
    def url(self) -> str:
        return f"mqtt://{HOST}:{self.port}"


@contextmanager
def local_broker(port: int = 0, *, embedded: bool = False) -> Iterator[LocalBroker]:
    """Accepts connections on entry. Port 0 is any free one."""
    port = free_port(port)
    if embedded or not find_mosquitto():
        # -P keeps the user's own files in the working folder from shadowing a library.
        command = [sys.executable, "-P", "-m", "fedbus_broker.local.embedded", HOST, str(port)]
        with _serving(command) as pid:
            yield LocalBroker(port, "embedded amqtt", pid)
    else:
        with mosquitto(f"listener {port} {HOST}\nallow_anonymous true\n{TUNING}") as pid:
            yield LocalBroker(port, "Mosquitto", pid)


def find_mosquitto() -> str | None:
    """Packages put it in a folder that is not on an ordinary user's PATH."""
    folders = [*os.get_exec_path(), "/usr/sbin", "/usr/local/sbin", "/opt/homebrew/sbin"]
    return shutil.which("mosquitto", path=os.pathsep.join(folders))


def free_port(port: int = 0) -> int:
    """`port` if nothing listens there, or any such port for 0."""
    if not 0 <= port <= 65535:
        raise FedbusError(f"The port must be 0 to 65535, not {port}.")
    try:
        with socket.create_server((HOST, port)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise FedbusError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0).lower()}. "
            "Choose another with --port, or use the broker that is there."
        ) from None


@contextmanager
def mosquitto(settings: str) -> Iterator[int]:
    """Mosquitto with this configuration. Gives its pid."""
    with ExitStack() as stack:
        # The file goes as soon as it has been read, so that not even a kill leaves it behind.
        with tempfile.TemporaryDirectory(prefix="fedbus-") as folder:
            file = Path(folder, "mosquitto.conf")
            file.write_text(settings)
            pid = stack.enter_context(_serving([find_mosquitto() or "mosquitto", "-c", str(file)]))
        yield pid


@contextmanager
def _serving(command: Sequence[str]) -> Iterator[int]:
    """Both brokers say "running" once they listen. A mere open port could be someone else's."""
    with (
        tempfile.TemporaryFile() as output,
        child(command, stdout=output, stderr=output, env=MALLOC | os.environ) as process,
    ):
        deadline = time.monotonic() + START_SECONDS
        while True:
            failed = process.poll() is not None or time.monotonic() > deadline
            said = os.pread(output.fileno(), 65536, 0).decode(errors="replace")
            if " running\n" in said:
                break
            if failed:
                last = said.strip().rpartition("\n")[2] or "it said nothing"
                raise FedbusError(f"The broker did not start: {last}")
            time.sleep(0.002)
        yield process.pid
