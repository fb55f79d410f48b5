"""The commands that start and steer a job."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from fedbus.cli.options import Job, JobFile, Json, option
from fedbus.cli.render.output import Output
from fedbus.cli.render.text import count, figures, secrecy

if TYPE_CHECKING:
    from fedbus.client.connection import ConnectionOptions
    from fedbus.client.fleet import Fleet, Row

HELD_BACK = 3  # the exit status


def submit(
    connection: "ConnectionOptions",
    job_file: JobFile,
    wait: Annotated[bool, option("--wait", None, "Show the job's rounds until it ends.")] = False,
    from_: Annotated[
        str | None,
        option("--from", "JOB", "Start from that job's model.", envvar="FEDBUS_FROM"),
    ] = None,
    timeout: Annotated[
        float, option("--timeout", "SECONDS", "How long to wait for a leader and servers.", min=0)
    ] = 60,
    json: Json = False,
) -> None:
    """Start a job in the fleet.

    Jobs for different models take turns. The job goes on when this command ends. With --wait, the
    exit status is 3 if the final model is held back from the devices.
    """
    from fedbus.cli.render.progress import fleet_with_progress
    from fedbus.cli.render.scores import spread_lines
    from fedbus.cli.render.tables import audience
    from fedbus_core.release import held_back_notice

    output = Output(json)
    fleet = fleet_with_progress(connection, output, timeout)
    job = fleet.submit(job_file, start_from=from_)
    submitted = (
        f"Submitted {job['name']!r} to fleet {job['fleet']!r}: {count(job['rounds'], 'round')}. "
        f"It is {secrecy(job['secure'])}."
    )
    if "repeat" in job:
        submitted += f" It runs again every {job['repeat']}, until `fedbus stop`."
    if not wait:
        output.result(job, submitted, "Follow it with `fedbus watch` or `fedbus dashboard`.")
        return
    output.say(submitted)
    end = job | fleet.wait(job["job"])
    output.say(*end["notices"])
    if end["held_back"]:
        outcome = held_back_notice(end["held_back"])
    elif release := end["released_to"]:
        outcome = f"It is released to {audience(release['tags'], release['share'])}."
    else:
        outcome = "It is not released. `fedbus release` hands it to the devices."
    rounds = count(end["rounds"], "round")
    output.result(
        end,
        f"{end['phase'].capitalize()} after {rounds}. {figures(end['metrics'])}",
        *spread_lines(end),
        outcome,
        f"Save the model with `fedbus export model.{job['format']}`.",
    )
    if end["phase"] != "finished" or end["held_back"]:
        raise typer.Exit(HELD_BACK if end["held_back"] else 1)


def pause(connection: "ConnectionOptions", job: Job = None, json: Json = False) -> None:
    """Open no more rounds until `resume`."""
    _steer(connection, json, lambda fleet: fleet.pause(job))


def resume(connection: "ConnectionOptions", job: Job = None, json: Json = False) -> None:
    """Go on with a paused job."""
    _steer(connection, json, lambda fleet: fleet.resume(job))


def stop(connection: "ConnectionOptions", job: Job = None, json: Json = False) -> None:
    """End the job. Devices keep the model that they have."""
    _steer(connection, json, lambda fleet: fleet.stop(job))


def extend(
    connection: "ConnectionOptions",
    rounds: Annotated[
        int, typer.Argument(metavar="ROUNDS", help="How many to add.", min=1, max=2**31)
    ],
    job: Job = None,
    json: Json = False,
) -> None:
    """Give the job more rounds, also after it has ended."""
    _steer(connection, json, lambda fleet: fleet.extend(rounds, job))


def recover(connection: "ConnectionOptions", json: Json = False) -> None:
    """Go on from what is left, when servers are gone for good.

    Rounds that only the lost servers held are lost with them.
    """
    _steer(connection, json, lambda fleet: fleet.recover())


def _steer(connection: "ConnectionOptions", json: bool, command: "Callable[[Fleet], Row]") -> None:
    from fedbus.cli.render.progress import fleet_with_progress

    output = Output(json)
    status = command(fleet_with_progress(connection, output))
    text = "Nothing was left of the job. Start one with `fedbus submit JOB.toml`."
    if job := status["job"]:
        done = f"{job['committed']} of {count(job['rounds'], 'round')}"
        text = f"The job {job['name']!r} is {status['phase']}, with {done} committed."
        text += " It does not run again." * ("run" in job and not job["next_run"])
    output.result(status, text)
