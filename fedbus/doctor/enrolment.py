"""`doctor`'s check of an enrolment kit, whose places and last day only the registrar knows."""

import asyncio
import secrets
from contextlib import suppress

from fedbus.client.connection import ConnectionOptions
from fedbus.doctor.finding import Finding
from fedbus.fleet.enrolment import NO_REQUEST, Applicant
from fedbus_broker.security.acl import user_name
from fedbus_broker.shell.shell import Shell
from fedbus_core.errors import FedbusError

ANSWER_SECONDS = 5.0


async def examine_enrolment(connection: ConnectionOptions, kit: str) -> Finding:
    """Applies without a key. A kit that can let a device in is refused for that cause alone."""
    user = user_name("enrolment", kit)
    applicant = Applicant(connection.topics, user, f"doctor-{secrets.token_hex(5)}", "")
    shell = Shell([applicant], connection.endpoint, client_id=user, patience=0)
    with suppress(TimeoutError, FedbusError):
        await asyncio.wait_for(shell.run(), ANSWER_SECONDS)
    if applicant.answer is None:
        return Finding("enrolment", "warning", "No answer. Check that `fedbus fleet serve` runs.")
    if applicant.answer.refused != NO_REQUEST:
        return Finding("enrolment", "fault", str(applicant.answer.refused))
    return Finding("enrolment", "ok", "The kit can let a device in.")
