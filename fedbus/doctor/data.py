"""`doctor`'s check of a device's data."""

from pathlib import Path

from fedbus.doctor.finding import Finding
from fedbus_core.errors import FedbusError
from fedbus_core.settings.data import DataSettings


def examine_data(path: Path, settings: DataSettings | None) -> Finding:
    """Reads the data as an agent would with these settings, or else reads its numeric columns."""
    from fedbus_edge_client.data.file_reader import column_files
    from fedbus_edge_client.data.schema import find_features
    from fedbus_edge_client.data.source import DataSource

    try:
        if settings is None:
            settings = DataSettings()
            if files := column_files(path, settings):
                settings = DataSettings(features=tuple(find_features(files[0], settings)))
        dataset = DataSource(path, settings, None).load()
    except OSError as error:
        return Finding("data", "fault", f"{error.filename} cannot be read: {error.strerror}.")
    except FedbusError as error:
        return Finding("data", "fault", str(error))
    text = f"{path} gives {len(dataset.train) + len(dataset.held_out):,} examples."
    if notes := dataset.notes():
        return Finding("data", "warning", " ".join([text, *notes]))
    return Finding("data", "ok", text)
