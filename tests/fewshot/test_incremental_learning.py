import numpy as np
import pytest
import torch

from detfs import Detector
from detfs.data.sampling import exclude_classes
from detfs.errors import ConfigError, DatasetError
from detfs.fewshot import incremental_learning, learner
from detfs.fewshot.active_learning import select_greedily
from detfs.inference import transduction
from detfs.io.dataset_writer import write_dataset
from detfs.modeling.nms import DetectionTensors

FAST_OVERRIDES = ["learn.effort=0.02", "learn.tokens=100"]


@pytest.fixture
def detector(tiny_model, make_dataset):
    """A detector with one network, fine-tuned on the scratches and dents of three images."""
    detector = Detector.load(tiny_model, device="cpu", overrides=FAST_OVERRIDES)
    detector.learn(exclude_classes(make_dataset(3), ["rust"]), only_new=True)
    return detector


@pytest.fixture
def tile_origins(monkeypatch):
    """Records the sorted origins of the support tiles of each `TokenLearner`."""
    origins = []

    def create_learner(model, support_set):
        origins.append(sorted(tile.origin for tile in support_set.tiles))
        return learner.TokenLearner(model, support_set)

    monkeypatch.setattr(incremental_learning, "TokenLearner", create_learner)
    return origins


def predict_query(detector, make_dataset):
    detections = detector.predict(make_dataset(1, seed=5).images[0].source, threshold=0)
    return detections.boxes.tolist(), detections.scores.tolist(), detections.labels


def test_learn_trains_new_supports_with_replay_crops(
    detector, make_dataset, tile_origins, tmp_path
):
    detector.save(tmp_path / "model")
    detector = Detector.load(tmp_path / "model", overrides=FAST_OVERRIDES)

    detector.learn(make_dataset(2, seed=1))

    assert tile_origins == [["replay"] * 6 + ["user"] * 2]
    (network,) = detector.model.networks
    assert network.classifier.shots.tolist() == [5, 5, 2]
    assert len(detector.model.replay_buffer.crops) == 12


def test_learn_replaces_replay_crops_of_repeated_images(detector, make_dataset, tile_origins):
    detector.learn(exclude_classes(make_dataset(4), ["rust"]))

    assert tile_origins == [["user"] * 4]
    assert len(detector.model.replay_buffer.crops) == 8
    assert (detector.model.ood_scorer.image_ids >= 0).sum(1).tolist() == [4, 4]


def test_learn_does_not_retrain_without_replay_crops(
    detector, make_dataset, tile_origins, tmp_path
):
    expected = predict_query(detector, make_dataset)
    detector.forget_pictures()
    detector.save(tmp_path / "model")
    assert b"JFIF" not in (tmp_path / "model").read_bytes()
    assert predict_query(detector, make_dataset) == expected

    detector.learn(exclude_classes(make_dataset(2, seed=1), ["rust"]))

    assert tile_origins == []
    assert detector.model.network.classifier.shots.tolist() == [5, 5]


def test_learn_limits_replay_buffer_size(tiny_model, make_dataset):
    detector = Detector.load(tiny_model, overrides=[*FAST_OVERRIDES, "learn.memory=0.02"])

    detector.learn(make_dataset(6), only_new=True, finetune=False)

    crops = detector.model.replay_buffer.crops
    assert sum(crop.byte_count for crop in crops) <= 20_000
    assert len({crop.name for crop in crops}) == 3


def test_rename_classes_changes_only_names(detector, make_dataset, tmp_path):
    boxes, scores, labels = predict_query(detector, make_dataset)
    new_names = {"scratch": "dent", "dent": "scratch"}
    detector.set_thresholds({"Dent": 0.9})

    detector.rename_classes(new_names)
    detector.save(tmp_path / "model")

    loaded = Detector.load(tmp_path / "model", device="cpu")
    expected_labels = [new_names[name] for name in labels]
    assert predict_query(loaded, make_dataset) == (boxes, scores, expected_labels)
    assert loaded.thresholds == {"dent": 0.35, "scratch": 0.9}


def test_remove_classes_drops_network_and_replay_crops(detector, make_dataset, shrink_boxes):
    expected_count = predict_query(detector, make_dataset)[2].count("dent")
    detector.learn(shrink_boxes(exclude_classes(make_dataset(3, seed=1), ["scratch", "dent"])))
    assert len(detector.model.networks) == 2

    detector.remove_classes("rust")

    assert predict_query(detector, make_dataset)[2].count("dent") == expected_count
    assert len(detector.model.networks) == 1
    assert {crop.name for crop in detector.model.replay_buffer.crops} == {"scratch", "dent"}


def test_remove_classes_does_not_reassign_objects_to_other_classes(tiny_model):
    detector = Detector.load(tiny_model, device="cpu")
    classifier = detector.model.network.classifier
    embedding = torch.nn.functional.normalize(classifier.representatives[0, :1], dim=1)

    detector.remove_classes([detector.classes[0]])

    probabilities = detector.model.network.classifier(embedding)
    assert probabilities.shape == (1, 2)
    assert probabilities.max() < 1.5 * classifier(embedding)[:, 1:].max()


def test_class_editing_rejects_invalid_arguments(detector, make_dataset):
    with pytest.raises(ConfigError, match="must be unique"):
        detector.rename_classes({"dent": "Scratch"})
    with pytest.raises(ConfigError, match="every class"):
        detector.remove_classes(["dent", "scratch"])
    with pytest.raises(DatasetError, match="no class 'rust'"):
        detector.set_thresholds({"rust": 0.5})
    with pytest.raises(ConfigError, match="at most 1"):
        detector.calibrate(make_dataset(1), recall={"dent": 90})
    assert detector.classes == ["dent", "scratch"]


def test_predict_applies_per_class_thresholds(detector, make_dataset):
    detector.set_thresholds({"scratch": 1, "dent": 0})

    assert set(detector.predict(make_dataset(1).images[0].source).labels) == {"dent"}
    assert detector.threshold == 0


def test_learn_trains_on_pseudo_labels_without_storing_their_crops(
    detector, make_dataset, tile_origins, tmp_path
):
    write_dataset(make_dataset(4, seed=2), tmp_path / "unlabeled", "voc")
    tile_origins.clear()

    detector.learn(make_dataset(2), only_new=True, unlabelled=tmp_path / "unlabeled")

    assert tile_origins == [["user"] * 2, ["pseudo_label"] * 4 + ["user"] * 2]
    assert len(detector.model.replay_buffer.crops) == 6


def test_select_greedily_prefers_underrepresented_clusters():
    cluster_gains = torch.tensor([[4.0, 0], [3, 0], [0, 1]])

    assert select_greedily(cluster_gains, torch.zeros(2), torch.ones(2), 5) == [0, 2, 1]
    assert select_greedily(cluster_gains, torch.tensor([100.0, 0]), torch.ones(2), 1) == [2]


def test_find_skip_reason_reports_skewed_drifted_and_small_batches(detector):
    def find_skip_reason(labels, image_embeddings):
        detections = [
            DetectionTensors(torch.zeros(1, 4), torch.ones(1), torch.tensor([label]))
            for label in labels
        ]
        return transduction.find_skip_reason(detector.model, detections, image_embeddings)

    support_embeddings = detector.model.ood_scorer.image_embeddings.repeat(4, 1)

    assert find_skip_reason([0, 1] * 6, support_embeddings) is None
    assert "skewed to 'scratch'" in find_skip_reason([0, 1, 1, 1, 1, 1] * 2, support_embeddings)
    assert "drifted" in find_skip_reason([0, 1] * 6, -support_embeddings)
    assert "fewer than 10" in find_skip_reason([0, 1], support_embeddings)


def test_stream_result_depends_on_batch_only_with_refine(tiny_model, make_single_defect_dataset):
    detector = Detector.load(tiny_model, device="cpu", overrides=FAST_OVERRIDES)
    detector.learn(make_single_defect_dataset(9), only_new=True, finetune=False)
    images = [image.source for image in make_single_defect_dataset(24, seed=1).images]

    def get_first_scores(batch, **options):
        return next(detector.stream(batch, threshold=0, ahead=False, **options)).scores[:5]

    single_image_scores = get_first_scores(images[:1])
    assert not np.allclose(get_first_scores(images, refine="representatives"), single_image_scores)
    assert np.array_equal(get_first_scores(images), single_image_scores)
