from types import SimpleNamespace

import pytest

from fedbus.daemon import on_release

RELEASE = SimpleNamespace(model="model", job="job", round=3)


def test_the_files_path_reaches_the_command_as_text(tmp_path):
    folder = tmp_path / "a $(touch b) c"
    command = f'printf %s "$RELEASE_FILE" > {tmp_path}/seen'
    assert on_release.run_on_release(command, folder, RELEASE, "model.onnx")
    assert (tmp_path / "seen").read_text() == str(folder / "model.onnx")


@pytest.mark.parametrize("command", ["exit 1", "sleep 60"])
def test_a_command_that_fails_or_hangs_is_a_failure(tmp_path, monkeypatch, command):
    monkeypatch.setattr(on_release, "SECONDS", 0.2)
    assert not on_release.run_on_release(command, tmp_path, RELEASE, "model.onnx")
