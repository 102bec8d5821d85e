import json
from dataclasses import replace

import lxml.html
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detfs import Detections, Detector, dataset_from_memory
from detfs.cli.main import main
from detfs.data.fingerprints import DuplicateFinder, DuplicateType, compute_fingerprint
from detfs.data.images import load_labeled_image
from detfs.evaluation.decisions import compute_decisions
from detfs.evaluation.evaluator import Evaluator
from detfs.evaluation.metrics import compute_metrics
from detfs.metrics import coco

LEFT, RIGHT = [10, 10, 30, 30], [60, 10, 80, 30]
THRESHOLDS = {"dent": 0.5, "rust": 0.5, "scratch": 0.5}


def make_ground_truth(*boxes_per_image):
    return dataset_from_memory(
        [np.zeros((500, 500), np.uint8)] * len(boxes_per_image),
        list(boxes_per_image),
        [["dent"] * len(boxes) for boxes in boxes_per_image],
    )


def make_detections(boxes, labels=None, scores=None):
    return Detections(
        np.float32(boxes).reshape(-1, 4),
        np.float32([0.9] * len(boxes) if scores is None else scores),
        labels or ["dent"] * len(boxes),
    )


def test_compute_metrics_caps_detections_only_under_coco_rule():
    boxes = [[x, y, x + 8, y + 8] for x in range(0, 500, 10) for y in range(0, 400, 10)]
    dataset, results = make_ground_truth(boxes), [make_detections(boxes)]

    assert len(boxes) == 2000
    assert compute_metrics(dataset, results).ap == pytest.approx(100)
    # 100 of 2,000 boxes reach the recall levels 0 to 0.05: 6 of 101.
    assert compute_metrics(dataset, results, rule="coco").ap == pytest.approx(600 / 101)


@pytest.mark.parametrize(("rule", "max_detections"), [("coco", 100), ("uncapped", 1000)])
@pytest.mark.parametrize("seed", range(3))
def test_compute_metrics_equals_pycocotools_with_crowds_and_ties(rule, max_detections, seed):
    rng = np.random.default_rng(seed)

    def sample_boxes(count):  # On a coarse grid, so that IoUs tie and fall on the thresholds.
        corners = 2 * rng.integers(0, 5, (count, 2))
        return np.hstack([corners, corners + 2 * rng.integers(4, 8, (count, 2))]).tolist()

    dataset = make_ground_truth(*map(sample_boxes, (25, 0, 8, 3)))
    dataset.images[0].ignored[:2] = True
    results = [
        make_detections(sample_boxes(count), scores=rng.integers(1, 20, count) / 20)
        for count in (coco.CHUNK_SIZE + 30, 5, 120, 0)
    ]

    def make_record(image_id, box, **fields):
        bbox = [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()]
        return {"image_id": image_id, "category_id": 1, "bbox": bbox, "area": 1, **fields}

    def build_index(records):
        index = COCO()
        index.dataset = {
            "images": [{"id": image_id} for image_id in range(4)],
            "categories": [{"id": 1}],
            "annotations": [record | {"id": n} for n, record in enumerate(records, start=1)],
        }
        index.createIndex()
        return index

    gt_index = build_index(
        make_record(image_id, box, iscrowd=int(is_crowd))
        for image_id, image in enumerate(dataset.images)
        for box, is_crowd in zip(image.boxes, image.ignored, strict=True)
    )
    detection_index = build_index(
        make_record(image_id, box, score=float(score))
        for image_id, detections in enumerate(results)
        for box, score in zip(detections.boxes, detections.scores, strict=True)
    )
    reference = COCOeval(gt_index, detection_index, "bbox")
    reference.params.areaRng, reference.params.maxDets = [[0, np.inf]], [max_detections]
    reference.evaluate()
    reference.accumulate()
    expected = 100 * reference.eval["precision"].mean(axis=1).ravel()

    metrics = compute_metrics(dataset, results, rule=rule)

    assert (metrics.ap, metrics.ap50, metrics.ap75) == pytest.approx(
        (expected.mean(), expected[0], expected[5]), abs=1e-9
    )


def test_evaluator_counts_class_with_only_false_positives(tmp_path):
    dataset = make_ground_truth([LEFT, RIGHT], [])
    results = [make_detections([LEFT]), make_detections([LEFT, RIGHT], ["rust", "rust"])]

    decisions = Evaluator(dataset, THRESHOLDS, report_path=tmp_path / "report.html")(
        results
    ).decisions

    assert decisions.format_summary().splitlines()[1:6] == [
        "class   TP  FP  FN  precision  recall    F1",
        "dent     1   0   1      100.0    50.0  66.7",
        "rust     0   2   0        0.0     0.0   0.0",
        "pooled   1   2   1       33.3    50.0  40.0",
        "Mean F1 over the classes: 33.3.",
    ]
    section = lxml.html.parse(tmp_path / "report.html").getroot().get_element_by_id("classes")
    rows = [[cell.text_content().strip() for cell in row] for row in section.xpath(".//tbody/tr")]
    assert [[row[0], *row[-6:]] for row in rows] == [
        ["dent", "1", "0", "1", "100%", "50%", "67%"],
        ["rust", "0", "2", "0", "0%", "0%", "0%"],
        ["Pooled", "1", "2", "1", "33%", "50%", "40%"],
    ]


def test_evaluator_counts_review_as_neither_escape_nor_false_reject(tmp_path):
    empty, detected = make_detections([]), make_detections([LEFT])
    blurred, muted = replace(empty, review_reason="blurred"), replace(empty, muted=detected)
    dataset = make_ground_truth(*[[LEFT]] * 4, *[[]] * 5)
    results = [detected, empty, blurred, muted, detected, blurred, empty, empty, empty]

    decisions = Evaluator(dataset, THRESHOLDS, report_path=tmp_path / "report.html")(
        results
    ).decisions

    assert decisions.format_summary().splitlines()[-4:] == [
        "Escapes: 25.0% (1 of 4 defective).",
        "False rejects: 20.0% (1 of 5 good).",
        "Defective, sent to review: 50.0% (2 of 4 defective).",
        "Good, sent to review: 20.0% (1 of 5 good).",
    ]
    report_text = lxml.html.parse(tmp_path / "report.html").getroot().text_content()
    assert "50.0%sent to review, of 4 defective" in report_text


def test_compute_decisions_does_not_count_incomplete_image_as_good():
    dataset = make_ground_truth([LEFT], [], [])
    dataset.images[1] = replace(dataset.images[1], incomplete=True)

    assert compute_decisions(dataset, [make_detections([])] * 3, THRESHOLDS).good == 1


def test_duplicate_finder_distinguishes_identical_image_from_copy(make_dataset):
    known, other = (load_labeled_image(image)[0] for image in make_dataset(2).images)
    finder = DuplicateFinder(compute_fingerprint(known)[None])

    for image_index, pixels in enumerate([other, known, known[:, ::-1]]):
        finder.check_image(image_index, pixels)

    assert finder.duplicates == {1: DuplicateType.IDENTICAL, 2: DuplicateType.COPY}


@pytest.mark.parametrize("has_report", [False, True])
def test_evaluate_warns_of_training_images(tiny_model, make_dataset, tmp_path, caplog, has_report):
    detector = Detector.load(tiny_model)
    report = tmp_path / "report.html" if has_report else None

    detector.evaluate(make_dataset(1, seed=1), report=report)
    assert "has learned from" not in caplog.text

    detector.evaluate(make_dataset(1), report=report)
    assert "has learned from 1 image of" in caplog.text


@pytest.mark.parametrize(("option", "name"), [("--out", "scores.json"), ("--report", "page.html")])
def test_eval_replaces_edited_output_only_with_force(tmp_path, option, name):
    Image.new("L", (100, 100)).save(tmp_path / "part.png")
    labels = {
        "images": [{"id": 1, "file_name": "part.png", "width": 100, "height": 100}],
        "categories": [{"id": 1, "name": "dent"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": LEFT}],
    }
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    (tmp_path / "detections.json").write_text(json.dumps([]))
    output_path = tmp_path / name
    command = ["eval", str(tmp_path / "labels.json"), option, str(output_path)]
    command += ["--detections", str(tmp_path / "detections.json")]
    assert main(command) == main(command) == 0
    edited_text = output_path.read_text().replace("dent", "crack")
    output_path.write_text(edited_text)

    assert main(command) != 0
    assert output_path.read_text() == edited_text
    assert main([*command, "--force"]) == 0
    assert "dent" in output_path.read_text()
