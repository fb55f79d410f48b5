"""A job's records, round by round, with the bytes that they name."""

from fedbus_core.blob import Blob, digest
from tests.core.consensus.records import job, record


def line(round):
    return f'{{"round":{round}}}\n' if round else ""


def history(round):
    return "".join(map(line, range(round + 1))).encode()


def model(round):
    return f"model {round}".encode()


def after_round(round, **fields):
    state = {"round": round, "line": line(round), "history": Blob.of(history(round))}
    state = job(weights=Blob.of(model(round)), **state | fields)
    return record(f"r{round}", parent=f"r{round - 1}" if round else None, serial=round, job=state)


def blobs(round):
    return {digest(data): data for data in (b"brief", model(round))}


def model_file(round):
    return f"blob-{digest(model(round))}"


HISTORY_FILE = job().history_name
