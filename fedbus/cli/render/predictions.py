"""`fedbus predict`: a line for each example."""

import sys

from fedbus.cli.render.output import Output
from fedbus.cli.render.text import printable
from fedbus.prediction import Predictions


def show_predictions(output: Output, predictions: Predictions) -> None:
    for count, fields in enumerate(predictions):
        if output.as_json:
            output.record(fields)
            continue
        if not count:
            output.say("  ".join(fields))
        output.say("  ".join(map(_shown, fields.values())))
    for note in predictions.notes:
        print(printable(note), file=sys.stderr)


def _shown(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_shown, value))
    return f"{value:.7g}" if isinstance(value, float) else str(value)
