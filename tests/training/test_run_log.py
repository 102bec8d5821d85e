from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from detfs import Detector


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_run(directory):
    """Returns the values of each scalar tag by step, and the hyperparameters."""
    events = EventAccumulator(str(directory)).Reload()
    scalars = {
        tag: {event.step: event.value for event in events.Scalars(tag)}
        for tag in events.Tags()["scalars"]
    }
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    return scalars, {key: getattr(value, value.WhichOneof("kind")) for key, value in values.items()}


def test_learn_and_evaluate_log_separate_runs_with_settings_and_ap(tiny_model, make_dataset):
    overrides = ["log_dir=logs", "learn.effort=0.005", "learn.tokens=48", "loss.box_weight=0"]
    validation = make_dataset(1, seed=1)
    for _ in range(2):
        detector = Detector.load(tiny_model, overrides=overrides)
        detector.learn(make_dataset(1), shots=1, seed=3, only_new=True, validation=validation)
    detector.save("learned")

    metrics = Detector.load("learned", overrides=["log_dir=logs"]).evaluate(validation)

    evaluation, first, second = sorted(Path("logs").iterdir())
    assert second.name == f"{first.name},run=2"
    for run in (first, evaluation):
        assert {"shots=1", "seed=3", "learn.effort=0.005"} <= set(run.name.split(","))
        assert "learning_rate" not in run.name
        hyperparameters = read_run(run)[1]
        assert (hyperparameters["loss.box_weight"], hyperparameters["shots"]) == (0, 1)
    scalars, _ = read_run(first)
    assert set(scalars["learn/box"].values()) == {0}
    assert all(0 < value <= 0.01 for value in scalars["learn/learning_rate"].values())
    assert list(scalars["validation/AP50"].values()) == [pytest.approx(metrics.ap50)]
    assert read_run(evaluation)[0]["eval/AP50"] == {0: pytest.approx(metrics.ap50)}


def test_train_logs_validation_curve_without_changing_weights(tiny_overrides, make_dataset):
    overrides = [*tiny_overrides, "train.tokens=48", "train.batch_size=1", "train.epochs=3"]
    Detector.train(make_dataset(1), overrides=overrides).save("expected")

    Detector.train(
        make_dataset(1), validation=make_dataset(1, seed=1), overrides=[*overrides, "log_dir=logs"]
    ).save("actual")

    (run,) = Path("logs").iterdir()
    assert list(read_run(run)[0]["validation/AP"]) == [2, 3, 4, 5, 6]
    assert Path("actual").read_bytes() == Path("expected").read_bytes()
