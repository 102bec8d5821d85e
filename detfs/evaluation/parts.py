"""Images of parts that are known to be good or defective, from labels or from MVTec's layout."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from detfs.bundle.model import Model
from detfs.data.fingerprints import DuplicateFinder, DuplicateType
from detfs.data.images import apply_exif_orientation, load_labeled_image
from detfs.data.in_memory import create_unlabeled_dataset
from detfs.data.pixels import Pixels
from detfs.data.resizing import get_image_size
from detfs.data.validation_issues import format_count, format_list
from detfs.errors import DatasetError
from detfs.evaluation.mvtec import is_mvtec_layout, iter_test_images
from detfs.inference.predictor import PredictOptions, predict_images
from detfs.inference.verdicts import check_region, is_center_in_region
from detfs.io.inputs import DatasetInput, PathLike, find_image_paths, load_dataset
from detfs.io.text_tables import escape_control_characters
from detfs.metrics.rates import ErrorRate
from detfs.structures import Dataset, Detections, LabeledImage
from detfs.training.loop import track_progress
from detfs.verdict_rules import Region

log = logging.getLogger(__name__)

DUPLICATE_WARNINGS = {
    DuplicateType.IDENTICAL: (
        "The detector has learned from %s, which lowers these rates: %s. Use held-out images."
    ),
    DuplicateType.COPY: (
        "Found %s with the same view as a training image: %s. That is expected from a fixed "
        "camera, but images of the same part would lower these rates."
    ),
}


@dataclass(frozen=True)
class Part:
    image: LabeledImage
    is_defective: bool
    mask_path: Path | None = None


@dataclass(frozen=True)
class ErrorRates:
    """The wrong verdicts. An image that is sent to review is neither kind of error."""

    escapes: ErrorRate  # defective images that pass
    false_rejects: ErrorRate  # good images that fail
    review_count: int

    def format_summary(self) -> str:
        lines = [
            _format_rate("Escapes", self.escapes, "defective"),
            _format_rate("False rejects", self.false_rejects, "good"),
        ]
        if self.review_count:
            lines.append(f"Sent to review, and in neither count: {self.review_count:,}.")
        return "\n".join(map(escape_control_characters, lines))


def _format_rate(title: str, rate: ErrorRate, category: str) -> str:
    if rate.rate is None:
        return f"{title}: not measured, as no image is {category}."
    low, high = rate.interval
    return (
        f"{title}: {rate.rate:.1f}% ({rate.error_count:,} of {rate.image_count:,} {category}; "
        f"95% interval {low:.1f}% to {high:.1f}%)."
    ) + (f" Worst first: {format_list(rate.names, 5)}." if rate.names else "")


def count_errors(
    parts: Sequence[Part], statuses: Sequence[str], scores: Sequence[float]
) -> ErrorRates:
    """Count the wrong `statuses`. `scores` order the errors, and are high for a defect."""
    rows = sorted(zip(scores, parts, statuses, strict=True), key=lambda row: row[0])

    def compute_rate(is_defective: bool, wrong_status: str) -> ErrorRate:
        group = [(part, status) for _, part, status in rows if part.is_defective == is_defective]
        names = [part.image.name for part, status in group if status == wrong_status]
        return ErrorRate(len(names), len(group), names if is_defective else names[::-1])

    return ErrorRates(
        compute_rate(True, "pass"), compute_rate(False, "fail"), statuses.count("review")
    )


def read_parts(
    data: DatasetInput | None, good: PathLike | None, region: Region | None = None
) -> list[Part]:
    """Read the test images of `data`, and `good`. Boxes count if their center is in `region`."""
    parts: list[Part] = []
    if isinstance(data, Dataset) or (data is not None and not is_mvtec_layout(data)):
        for image in load_dataset(data, None, None, "eval").images:
            oriented = apply_exif_orientation(image)
            ignored = oriented.ignored[is_center_in_region(oriented.boxes, region)]
            # An ignored or a lost box may be a defect, so such an image is not known to be good.
            if (is_defective := not ignored.all()) or not (len(ignored) or image.incomplete):
                parts.append(Part(image, is_defective))
    elif data is not None:
        parts = _read_mvtec_parts(Path(data).expanduser())
    if good is not None:
        images = create_unlabeled_dataset(find_image_paths(good)).images
        paths = {_resolve_source(part.image) for part in parts}  # Each image counts once.
        parts += [Part(image, False) for image in images if _resolve_source(image) not in paths]
    return parts


def _resolve_source(image: LabeledImage) -> Path | None:
    return image.source.resolve() if isinstance(image.source, Path) else None


def _read_mvtec_parts(root: Path) -> list[Part]:
    rows = list(iter_test_images(root))
    if not rows:
        raise DatasetError(f"{root / 'test'} has no images in its subdirectories.")
    images = create_unlabeled_dataset([path for path, _, _ in rows]).images
    return [Part(image, *row[1:]) for image, row in zip(images, rows, strict=True)]


def predict_parts(
    model: Model, parts: Sequence[Part], threshold: float | None
) -> Iterator[Detections]:
    """Yield the detections and anomalies of each of `parts`."""
    options = PredictOptions(threshold, anomalies=True, region=model.rules.region)
    return predict_images(model, _iter_pixels(model, parts), options, prefetch=True)


def _iter_pixels(model: Model, parts: Sequence[Part]) -> Iterator[Pixels]:
    """Load the images of `parts`, and warn of those that `model` learned from."""
    finder = DuplicateFinder(model.replay_buffer.fingerprints)
    for index in track_progress(range(len(parts)), "detecting"):
        pixels = load_labeled_image(parts[index].image)[0]
        check_region(model.rules.region, get_image_size(pixels))
        finder.check_image(index, pixels)
        yield pixels
    for duplicate_type, message in DUPLICATE_WARNINGS.items():
        if indices := [
            i for i, actual_type in finder.duplicates.items() if actual_type == duplicate_type
        ]:
            names = [parts[index].image.name for index in indices]
            log.warning(message, format_count(len(names), "image"), format_list(names, 3))
