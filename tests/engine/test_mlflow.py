"""A visualizer backend other than TensorBoard's: MLflow's, with a local file store."""

from pathlib import Path

import pytest

from ..helpers import TINY, read_logged_values, run_train, write_config


@pytest.mark.slow
def test_train_records_one_mlflow_run(data, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")  # before the import
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow = pytest.importorskip("mlflow")
    tracking_uri = "mlruns"
    backends = [dict(type="LocalVisBackend"), dict(type="MLflowVisBackend", tracking_uri=tracking_uri)]
    config = write_config(TINY, visualizer=dict(vis_backends=backends))
    run_train(config, "--data-root", data["imagenet"], "--work-dir", "run")

    client = mlflow.MlflowClient(tracking_uri)
    (run,) = client.search_runs([client.get_experiment_by_name("Default").experiment_id])
    assert (run.info.status, run.data.params["model.backbone.type"]) == ("FINISHED", "MLT")
    for key, count in {"loss": 12, "accuracy/top1": 3}.items():
        values = [metric.value for metric in client.get_metric_history(run.info.run_id, key)]
        assert len(values) == count
        assert values == read_logged_values(Path("run"), key)
