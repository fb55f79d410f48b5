"""`agent --on-release`: the owner's shell command, run when a released model is in place."""

import atexit
import os
import signal
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

import structlog

from fedbus_core.release import Release

SECONDS = 60.0

log = structlog.get_logger()


def run_on_release(command: str, folder: Path, release: Release, file: str) -> bool:
    """Returns whether it succeeded. The release is given in variables, never in the command."""
    variables = {
        "RELEASE_FILE": str(folder / file),
        "RELEASE_MODEL": release.model,
        "RELEASE_JOB": release.job,
        "RELEASE_ROUND": str(release.round),
    }
    try:
        process = subprocess.Popen(
            command,
            shell=True,
            stdin=subprocess.DEVNULL,
            env=os.environ | variables,
            start_new_session=True,  # so that a time-out ends all that it has started
        )
    except OSError as error:
        log.error("--on-release cannot be started", cause=str(error))
        return False
    end = partial(_end, process)
    atexit.register(end)  # or it would outlive an agent that is stopped
    try:
        if status := process.wait(SECONDS):
            log.error("--on-release failed", status=status)
        return not status
    except subprocess.TimeoutExpired:
        end()
        log.error("--on-release was ended", after_seconds=SECONDS)
        return False
    finally:
        atexit.unregister(end)


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
