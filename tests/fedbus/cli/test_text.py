import pytest

from fedbus.cli.render.text import figures

METRICS = {"accuracy": 0.97, "loss": 0.2, "train_loss": 0.1, "f1": 0.49, "recall_ok": 1}
METRICS |= {"recall_fault": 0, "precision_ok": 0.97, "f1_fault": 0}


@pytest.mark.parametrize(("ratio", "shown"), [(32, "recall_fault 0.0%, "), (1.2, "")])
def test_the_worst_recall_follows_accuracy_where_classes_are_uneven(ratio, shown):
    line = figures(METRICS | {"imbalance_ratio": ratio})
    assert line == f"accuracy 97.0%, {shown}loss 0.2, train_loss 0.1, f1 0.49"
