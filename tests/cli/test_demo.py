"""The demo command."""

from pathlib import Path

import pytest
from PIL import Image

from mlt_mm.apis.demo import DemoJob
from mlt_mm.cli import demo


@pytest.fixture(autouse=True)
def select_classifier_job(monkeypatch):
    """Select one job, with an unreachable minimum score. `make demo` runs all four, which takes minutes."""
    monkeypatch.setattr(demo, "CLASSIFIER_JOB", DemoJob("imagenet", "Classifier", {"accuracy/top1": 101}))
    monkeypatch.setattr(demo, "DOWNSTREAM_JOBS", ())


@pytest.mark.slow
def test_demo_trains_and_fails_below_minimum_score(capsys):
    with pytest.raises(SystemExit, match="Classifier's accuracy/top1 is below 101"):
        demo.main([])
    assert "$ mlt-mm train demo/imagenet --no-validate" in capsys.readouterr().out
    assert float(Path("work_dirs/demo/metrics.md").read_text().split("|")[-2]) > 70
    assert Image.open("work_dirs/demo/predictions.png").width == 1200


def test_demo_writes_markdown_table_and_prediction_grid(monkeypatch):
    def evaluate_job(job, data_root, work_dir, checkpoint):
        (work_dir / "pictures/imagenet").mkdir(parents=True)
        Image.new("RGB", (64, 64), "red").save(work_dir / "pictures/imagenet/image.png")
        return {"accuracy/top1": 97.54}

    monkeypatch.setattr(demo, "write_datasets", lambda directory, **counts: {"imagenet": directory})
    monkeypatch.setattr(demo, "train_job", lambda *args, **kwargs: Path("model.pth"))
    monkeypatch.setattr(demo, "evaluate_job", evaluate_job)
    with pytest.raises(SystemExit, match="Classifier's accuracy/top1 is below 101"):
        demo.main([])
    header, _, row = Path("work_dirs/demo/metrics.md").read_text().splitlines()
    assert header.replace(" ", "") == "|Model|Layout|Metric|%|"
    assert row.replace(" ", "") == "|Classifier|imagenet|accuracy/top1|97.5|"
    assert Image.open("work_dirs/demo/predictions.png").getpixel((50, 100)) == (255, 0, 0)
