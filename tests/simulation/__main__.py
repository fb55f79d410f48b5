"""Replay one seed with its logs, or run a range of seeds.

python -m tests.simulation 417
python -m tests.simulation 0 20000
python -m tests.simulation --secure 0 5000
"""

import gc
import sys
import traceback

import structlog

from tests.simulation import schedule, secrecy
from tests.simulation.referee import Broken
from tests.simulation.world import quiet


def main(play, first, end=None):
    if end is None:
        renderer = structlog.dev.ConsoleRenderer(colors=False, pad_event_to=16)
        structlog.configure(processors=[renderer])
        play(first, print)
        print(f"seed {first} holds")
        return 0
    quiet()
    gc.freeze()
    gc.set_threshold(10_000)
    failed = 0
    for seed in range(first, end):
        try:
            play(seed)
        except (Broken, Exception):
            failed += 1
            print(f"seed {seed}: {traceback.format_exc().splitlines()[-1]}", flush=True)
    print(f"{end - first - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    seeds = [int(argument) for argument in sys.argv[1:] if argument != "--secure"]
    sys.exit(main((secrecy if "--secure" in sys.argv else schedule).play, *seeds))
