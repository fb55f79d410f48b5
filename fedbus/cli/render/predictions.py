"""`fedbus predict`: a line for each example."""

import sys
from itertools import islice

from fedbus.cli.render.output import Output
from fedbus.cli.render.text import printable
from fedbus.prediction import Predictions

LINES_AT_ONCE = 1000


def show_predictions(output: Output, predictions: Predictions) -> None:
    rest = iter(predictions)
    for count, batch in enumerate(iter(lambda: list(islice(rest, LINES_AT_ONCE)), [])):
        if output.as_json:
            output.record(*batch)
            continue
        if not count:
            output.say("  ".join(batch[0]))
        output.say(*("  ".join(map(_shown, fields.values())) for fields in batch))
    for note in predictions.notes:
        print(printable(note), file=sys.stderr)


def _shown(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_shown, value))
    return f"{value:.7g}" if isinstance(value, float) else str(value)
