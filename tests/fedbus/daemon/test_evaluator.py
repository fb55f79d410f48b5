from threading import Event

import numpy as np

from fedbus.daemon import evaluator
from fedbus_core.brief import Brief
from fedbus_core.settings.job import Job
from fedbus_core.tensors.weights import Manifest
from fedbus_edge_client.training.custom_trainer import CustomTrainer


def test_rounds_go_on_without_an_evaluation_that_hangs_and_use_it_again_when_it_returns(
    tmp_path, monkeypatch
):
    weights, freed, calls = {"w": np.zeros(2, np.float32)}, Event(), []
    job = Job.model_validate({"rounds": 1, "model": {"file": "w.npz"}})
    brief = Brief(job=job, manifest=Manifest.of(weights))
    model = brief, brief.manifest.pack(weights)

    def evaluate(weights, task):
        calls.append(task)
        freed.wait(60)
        return {"accuracy": 0.5}

    monkeypatch.setattr(evaluator, "LEAST_SECONDS", 0.01)
    test = evaluator.Evaluator(tmp_path, CustomTrainer(None, evaluate))
    assert not test.or_nothing(*model).scores and not test.or_nothing(*model).scores

    monkeypatch.setattr(evaluator, "LEAST_SECONDS", 60)
    freed.set()
    test._thread.join()
    assert test.or_nothing(*model).scores["accuracy"][0] == 0.5 and len(calls) == 2
