import lxml.html
import numpy as np
import pytest

from detfs import Detections, dataset_from_memory
from detfs.evaluation.error_analysis import ErrorAnalysisData
from detfs.evaluation.evaluator import Evaluator

LEFT, RIGHT = [10, 10, 30, 30], [60, 10, 80, 30]
IMAGE_COUNT = 2


@pytest.fixture
def write_report(tmp_path):
    """Each image has a dent at LEFT and `<rust>` at RIGHT, and only the dent has a proposal."""

    def build_analysis_data(matches, errors):
        embeddings = np.eye(2, dtype=np.float32)
        return ErrorAnalysisData(
            embeddings[matches.ground_truth.labels],
            embeddings[errors.false_positives.labels],
            matches.ground_truth.labels == 0,
        )

    def write(classes, boxes, labels, has_model=True):
        images = [np.zeros((40, 100, 3), np.uint8)] * IMAGE_COUNT
        dataset = dataset_from_memory(
            images, [[LEFT, RIGHT]] * IMAGE_COUNT, [["dent", "<rust>"]] * IMAGE_COUNT
        )
        detections = Detections(np.float32(boxes), np.full(len(boxes), 0.9, "f4"), labels)
        path, thresholds = tmp_path / "report.html", dict.fromkeys(classes, 0.5)
        evaluator = Evaluator(dataset, thresholds, report_path=path)
        evaluator([detections] * IMAGE_COUNT, build_analysis_data if has_model else None)
        return lxml.html.parse(path).getroot()

    return write


@pytest.mark.parametrize(
    ("has_model", "expected_ending"), [(True, ", and its main cause is the proposals"), (False, "")]
)
def test_report_starts_with_worst_class_and_its_main_cause(
    write_report, has_model, expected_ending
):
    report = write_report(["dent", "<rust>"], [LEFT], ["dent"], has_model)

    assert report.findtext(".//section/h2") == f"The worst class is <rust>{expected_ending}"
    assert "Missing" not in report.text_content()


def test_report_attributes_errors_on_unlearned_class_to_missing_class(write_report):
    report = write_report(["dent"], [LEFT, RIGHT], ["dent", "dent"])

    assert report.findtext(".//section/h2") == "The class <rust> is missing from the model"
    causes = report.get_element_by_id("causes")
    assert causes.findtext(".//h3") == "Missing: 100%"
    assert "2 false negatives, 2 false positives" in causes.text_content()


def test_report_names_no_worst_class_without_errors(write_report):
    report = write_report(["dent", "<rust>"], [LEFT, RIGHT], ["dent", "<rust>"])

    assert report.get_element_by_id("worst", None) is None
