"""A device's key and its signing request, made in a child process.

`cryptography` takes 11 MiB and cannot be unloaded. An agent that enrols needs it for a moment.
"""

import subprocess
import sys

from fedbus_core.errors import FedbusError

# The child finds its packages where this process does, as in a device's bundle.
CHILD = """
import sys
sys.path[:] = sys.argv[1:]
from fedbus_broker.security.certificates import new_key, signing_request
key = sys.stdin.read() or new_key()
print(key, signing_request(key), sep="\\0", end="")
"""


def key_and_request(key: str | None) -> tuple[str, str]:
    """Returns the key, which is new unless one is given, and a signing request for it."""
    command = [sys.executable, "-I", "-c", CHILD, *sys.path]
    done = subprocess.run(command, input=key or "", capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise FedbusError(f"Cannot make this device's request for a certificate: {cause}")
    key, request = done.stdout.split("\0")
    return key, request
