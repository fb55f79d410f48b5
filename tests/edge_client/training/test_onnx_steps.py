import numpy as np
import pytest

from fedbus_core.blob import Blob
from fedbus_core.protocol.device import Invite
from fedbus_edge_client.round.local_update import LocalUpdate
from fedbus_edge_client.training import onnx_steps
from fedbus_edge_client.training.onnx_trainer import OnnxTrainer
from fedbus_edge_client.training.optimisers import Optimiser
from tests.model.harness import Device, numbers
from tests.networks import mlp

MLP = mlp([4, 8, 3])
X = numbers(50, 4)
Y = X[:, :3].argmax(1)


@pytest.fixture
def optimised(monkeypatch):
    """The vector of weights that each optimiser is given to change."""
    vectors = []

    def optimiser(settings, weights, gradient):
        vectors.append(weights)
        return Optimiser(settings, weights, gradient)

    monkeypatch.setattr(onnx_steps, "Optimiser", optimiser)
    return vectors


def test_an_agents_weights_train_without_a_copy(tmp_path, optimised):
    handed = {}

    class Trainer(OnnxTrainer):
        def train(self, brief, weights, task):
            handed.update(weights)
            return super().train(brief, weights, task)

    np.savez(tmp_path / "data.npz", x=X, y=Y)
    device = Device(MLP)
    model = bytes(device.submission.weights)
    blobs = {"brief": Blob.of(device.brief.encode()), "weights": Blob.of(model)}
    invite = Invite.model_construct(job="j", round=1, duty="train", **blobs)

    update = LocalUpdate("d", Trainer(), tmp_path / "data.npz").run(invite, device.brief, model)

    assert update.announcement.norms[0] > 0
    [vector] = optimised
    assert [np.shares_memory(vector, tensor) for tensor in handed.values()] == [True] * 4


def test_views_of_one_buffer_in_another_order_train_alike():
    device, reordered = Device(MLP), Device(MLP)
    buffer, offset = np.empty(device.brief.manifest.count, np.float32), 0
    for name, tensor in reversed(device.weights.items()):
        reordered.weights[name] = buffer[offset : offset + tensor.size].reshape(tensor.shape)
        reordered.weights[name][...] = tensor
        offset += tensor.size

    assert device.train(X, Y) == reordered.train(X, Y)
    assert all((reordered.weights[name] == array).all() for name, array in device.weights.items())
