"""Scores a round's model on a test file, which no device trains on."""

import math
import os
from dataclasses import replace
from pathlib import Path
from threading import Thread
from time import monotonic

import structlog

from fedbus_core.blob import Buffer
from fedbus_core.brief import Brief
from fedbus_core.errors import DeviceError, FedbusError
from fedbus_core.metrics.scored import Scored
from fedbus_core.task import Task
from fedbus_core.trees.forest import Forest
from fedbus_edge_client.data.source import CachedSource
from fedbus_edge_client.kinds.evaluation import checked
from fedbus_edge_client.training.flower_trainer import FlowerTrainer
from fedbus_edge_client.training.loading import OwnTrainer
from fedbus_edge_client.training.onnx_steps import plan_of, score_examples
from fedbus_edge_client.trees.scoring import ForestScorer

ALL = math.nextafter(1, 0)  # the largest share that can be held out
# A round waits this long for its test metrics, or three times as long as they last took.
LEAST_SECONDS = 30.0

log = structlog.get_logger()


class Evaluator:
    """Scores a model on the test file, with `trainer`'s `evaluate` or else the built-in metrics."""

    def __init__(self, test: Path, trainer: OwnTrainer | None = None) -> None:
        self._test, self._trainer = test.expanduser().absolute(), trainer
        self._source, self._forests = CachedSource(), ForestScorer()
        self._thread: Thread | None = None
        self._seconds = LEAST_SECONDS
        if not os.path.exists(self._test):
            raise FedbusError(f"There is no {test}. Give --test a file that exists.")
        if isinstance(trainer, FlowerTrainer):
            raise FedbusError("A Flower client scores only its own data. Leave out --test.")
        if trainer and trainer.evaluate_function is None:
            raise FedbusError(
                "--test needs a function `evaluate(weights, task)` beside your trainer. It finds "
                "the file in task.data, and returns a dict of metrics."
            )

    def __call__(self, brief: Brief, weights: Buffer) -> Scored:
        try:
            scored = self._score(brief, weights)
            return replace(scored, scores=checked(scored.scores))
        except DeviceError as error:
            raise FedbusError(f"Cannot score --test: {error}".replace("--data", "--test")) from None
        except Exception as error:
            raise FedbusError(f"Cannot score --test: {type(error).__name__}: {error}") from error

    def or_nothing(self, brief: Brief, weights: Buffer) -> Scored:
        """No metrics after a failure or a hang, so that a bad test file does not stop a fleet."""
        if self._thread and self._thread.is_alive():
            log.error("no test metrics", cause="an earlier evaluation has not returned")
            return Scored()
        results: list[Scored] = []

        def score() -> None:
            began = monotonic()
            try:
                results.append(self(brief, weights))
            except FedbusError as error:
                log.error("no test metrics", cause=str(error))
            self._seconds = max(LEAST_SECONDS, 3 * (monotonic() - began))

        self._thread = Thread(target=score, name="fedbus-test", daemon=True)
        self._thread.start()
        self._thread.join(seconds := self._seconds)
        if self._thread.is_alive():
            log.error("no test metrics", cause=f"the evaluation took over {seconds:.0f} s")
        return results[0] if results else Scored()

    def _score(self, brief: Brief, buffer: Buffer) -> Scored:
        job, weights = brief.job, brief.manifest.unpack(buffer)
        all_of_it = {"files": None, "max_examples": None}
        if self._trainer and not job.trees:
            held_out = job.data.model_copy(update={"holdout": ALL, **all_of_it})
            task = Task(0, "test", self._test, job.train.config(), job.seed, held_out)
            return self._trainer.score(brief, weights, replace(task, model=job.model.name))
        whole = job.data.model_copy(update={"holdout": 0, **all_of_it})
        dataset = self._source.load(self._test, whole, plan_of(brief).example)
        if job.trees:
            return self._forests.score(job, Forest.decode(buffer), dataset.train)
        return score_examples(brief, weights, dataset.train)
