"""The sample that `fedbus init` writes when it is given no data."""

import numpy as np

MADE_UP_TARGET = "state"


def made_up_csv(rows: int = 2000) -> str:
    """Readings of pumps that do not exist: a worn one shakes, and a blocked one runs hot."""
    random = np.random.default_rng(0)
    centres = {"ok": (55, 2.0, 4.0), "worn": (60, 4.5, 3.7), "blocked": (72, 2.6, 5.2)}
    states = random.choice(list(centres), rows, p=[0.5, 0.25, 0.25])
    readings = random.normal([centres[state] for state in states], (4, 0.6, 0.35))
    lines = [
        f"{temperature:.1f},{vibration:.2f},{pressure:.2f},{state}\n"
        for (temperature, vibration, pressure), state in zip(readings, states, strict=True)
    ]
    return f"temperature,vibration,pressure,{MADE_UP_TARGET}\n" + "".join(lines)
