"""Derives watches.npz from the wheel of seglearn 1.2.5: python derive.py WHEEL"""

import hashlib
import io
import sys
import zipfile
from pathlib import Path

import numpy as np

SOURCE = "seglearn/data/watch_dataset.npy"
SOURCE_SHA256 = "eb122f23cdf06ef6bd6c6c5312958ec5cf9d038e2e6d457b8081662c75a42537"


def derive(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        raw = archive.read(SOURCE)
    if hashlib.sha256(raw).hexdigest() != SOURCE_SHA256:  # it is a pickle, so trust no other
        sys.exit(f"{wheel} does not hold the data of seglearn 1.2.5.")
    source = np.load(io.BytesIO(raw), allow_pickle=True).item()
    # The mean of each pair of readings halves the rate of 50 Hz.
    halved = [x[: len(x) // 2 * 2].reshape(-1, 2, x.shape[1]).mean(axis=1) for x in source["X"]]
    np.savez_compressed(
        Path(__file__).with_name("watches.npz"),
        readings=np.asfortranarray(np.round(np.concatenate(halved) * 100).astype(np.int16)),
        channels=source["X_labels"],
        lengths=[len(x) for x in halved],
        person=np.asarray(source["subject"], np.uint8),
        exercise=np.asarray(source["y"], np.uint8),
        exercises=source["y_labels"],
    )


if __name__ == "__main__":
    derive(Path(sys.argv[1]))
