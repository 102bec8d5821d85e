"""The example notebook, with the real backbone at a low resolution."""

import json
from functools import partial
from pathlib import Path

from detfs import Detector

NOTEBOOK_PATH = Path(__file__).parents[1] / "examples" / "quickstart.ipynb"


def test_notebook_cells_run_and_detect_defects(real_backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pretrained = partial(Detector.pretrained, overrides=["learn.tokens=144"])
    monkeypatch.setattr(Detector, "pretrained", pretrained)
    cells, namespace = json.loads(NOTEBOOK_PATH.read_text(encoding="utf-8"))["cells"], {}

    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), namespace)

    assert "rust" in list(namespace["detections"].labels)
    assert namespace["detections"].plot()._repr_png_().startswith(b"\x89PNG")
    assert namespace["metrics"].ap50 > 50
