import re
from pathlib import Path

import numpy as np

from tests.end_to_end.harness import fedbus

GUIDE = Path(__file__).parents[2] / "docs/own-trainer.md"


def test_the_guides_trainer_finds_the_line(tmp_path):
    for name, language in ("trainer.py", "python"), ("job.toml", "toml"):
        [text] = re.findall(rf"```{language}\n(.*?)```", GUIDE.read_text(), re.DOTALL)
        (tmp_path / name).write_text(text)
    x, line = np.random.default_rng(0).normal(size=(200, 3)), [2, -1, 0.5]
    np.savez(tmp_path / "data.npz", x=x, y=x @ line)
    np.savez(tmp_path / "start.npz", w=np.zeros(3, "float32"))
    fedbus(tmp_path, "run", "job.toml", "--data", "data.npz", "--trainer", "trainer.py:train")
    with np.load(tmp_path / "fedbus-out/weights.npz") as result:
        np.testing.assert_allclose(result["w"], line, atol=1e-3)
