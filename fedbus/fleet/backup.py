"""`fleet backup`: a consistent copy of a fleet folder, even while `fleet serve` runs."""

from pathlib import Path

from fedbus.fleet import settings as settings_file
from fedbus.fleet.folder import MEMBERS_DB, FleetFolder
from fedbus.fleet.members_db import MembersDb
from fedbus.fleet.private_files import write_private
from fedbus_core.errors import FedbusError


def back_up(folder: FleetFolder, copy: Path) -> None:
    source, copy = folder.path.resolve(), copy.expanduser().resolve()
    register, settings = source / MEMBERS_DB, source / settings_file.FILE
    try:
        if copy.is_relative_to(source) or (copy.exists() and any(copy.iterdir())):
            raise FedbusError(f"{copy} is not empty, or is in the fleet folder. Name a new folder.")
        write_private(copy, {})
        copy.chmod(0o700)
        with folder.members_db(write=True):  # every change to the folder takes this lock
            with folder.members_db() as db:
                write_private(copy, {MEMBERS_DB: db.snapshot()})
            with MembersDb.open(copy / MEMBERS_DB, write=True) as db:
                db.note_backup()
            files = [file for file in source.rglob("*") if file.is_file()]
            # fleet.toml goes last, so a copy that was cut short is not taken for a fleet folder.
            for file in [*(file for file in files if file not in (register, settings)), settings]:
                place = copy / file.parent.relative_to(source)
                write_private(place, {file.name: file.read_bytes()})
    except OSError as error:
        raise FedbusError(f"Cannot copy the fleet folder to {copy}: {error.strerror}.") from None
