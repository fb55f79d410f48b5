"""Opens a file by what it holds, whatever its name, and names the formats that are not read."""

import re
from pathlib import Path

from fedbus_core.errors import DeviceError
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.formats.columns import ColumnFile
from fedbus_edge_client.data.formats.csv.file import CsvFile
from fedbus_edge_client.data.formats.json_lines import JsonLinesFile
from fedbus_edge_client.data.formats.parquet import ParquetFile
from fedbus_edge_client.data.formats.text import TextFile, first_bytes

FOREIGN = {
    rb"PK\x03\x04.*(xl/|\[Content_Types\]|_rels/|docProps/)": "an Excel workbook (.xlsx)",
    rb"PK\x03\x04.*opendocument": "an OpenDocument file (.ods)",
    rb"PK\x03\x04": "a zip archive",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook (.xls)",
    rb".{257}ustar": "a tar archive",
    rb"BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "packed in another way than by gzip",
    rb"\x89HDF|CDF[\x01\x02]": "an HDF5 or NetCDF file",
    rb"MATLAB \d": "a MATLAB file",
    rb"\x93NUMPY": "a single numpy array (.npy)",
    rb"ARROW1": "an Arrow or Feather file",
    rb"TDSm": "a TDMS file",
    rb"%PDF|\x89PNG|\xff\xd8\xff|RIFF": "a document, a picture or a sound",
    rb"(\xef\xbb\xbf)?\s*<(\?xml|!DOCTYPE|html)": "XML or HTML",
    rb"(\xef\xbb\xbf)?\s*\[\s*\{[^\n]*\}, ?\{": "one JSON array, not JSON Lines",
    rb"[\w-]+,\w+=[^ \n]+ \w+=": "in InfluxDB's line protocol",
    rb"\0{16}": "filled with zeros, as after a power cut",
}
CONTROLS = re.compile(r"[\x01-\x08\x0e-\x19]")


def is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def open_columns(path: Path, settings: DataSettings, *, is_live: bool = False) -> ColumnFile:
    """`is_live` says that the file has been seen to grow, so its last line may be partial."""
    start, is_packed = first_bytes(path)
    if start.startswith((b"SQLite format 3\0", b"PAR1")) and is_packed:
        raise _foreign(path, "a gzipped SQLite or Parquet file")
    if start.startswith(b"SQLite format 3\0"):
        from fedbus_edge_client.data.formats.sqlite import SqliteFile  # some Pythons lack it

        return SqliteFile(path, settings)
    if start.startswith(b"PAR1\x15"):
        return ParquetFile(path, settings)
    for pattern, what in FOREIGN.items():
        if re.match(pattern, start, re.DOTALL):
            raise _foreign(path, what)
    text = TextFile(path, settings.encoding)
    if len(CONTROLS.findall(text.start[:200])) > 8:
        raise _foreign(path, "a binary file")
    if re.search(r'^\s*\{\s*"', text.start, re.MULTILINE):
        return JsonLinesFile(text, settings)
    return CsvFile(text, settings, is_live)


def _foreign(path: Path, what: str) -> DeviceError:
    return DeviceError(
        "unknown_format", f"{path} is {what}. Save it as CSV, JSON Lines, SQLite, Parquet or .npz."
    )
