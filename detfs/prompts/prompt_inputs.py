"""The inputs of learning from names: the images to examine, the user's boxes, and the examples."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from detfs.bundle.model import Model
from detfs.data.class_names import match_classes
from detfs.data.formats.discovery.search import find_label_sets
from detfs.data.images import get_image_path
from detfs.data.sampling import sample_shots
from detfs.data.validation_issues import format_count, format_list
from detfs.errors import DatasetError, NoLabelsError
from detfs.io.inputs import PathLike, find_image_paths
from detfs.prompts.examples import EXAMPLES_PER_CLASS, MAX_IMAGE_COUNT, Examples, find_examples
from detfs.structures import Dataset

log = logging.getLogger(__name__)


def read_prompt_inputs(
    data: object, read_labels: Callable[[], Dataset], unlabeled: PathLike | None
) -> tuple[list[Path], Dataset | None]:
    """Return the images in which to look for examples, and the labels of `data` if it has any.

    `read_labels` reads `data` with its unlabeled images. Those of other splits are not examined.
    """
    paths = [] if unlabeled is None else find_image_paths(unlabeled)
    if isinstance(data, list | tuple):
        return find_image_paths([*data, *paths]), None
    path = Path(data).expanduser() if isinstance(data, str | Path) else None
    directories = [path] if path and path.is_dir() else []
    if directories and not _has_label_files(directories[0]):
        return find_image_paths([*directories, *paths]), None
    labels = read_labels()
    paths += filter(None, map(get_image_path, labels.images))
    paths = find_image_paths(paths + directories * (labels.split is None))
    if not paths:
        raise DatasetError("Names and sketches need image files. Pass `unlabelled` images.")
    if not (box_count := int(labels.count_boxes_per_class().sum())):
        return paths, None
    log.info("Also learning from the %s in %s.", format_count(box_count, "box"), labels.origin)
    # An image without boxes would be background, although it may show a named class.
    images = [image for image in labels.images if not image.ignored.all()]
    return paths, replace(labels, images=images)


def _has_label_files(directory: Path) -> bool:
    try:
        return bool(find_label_sets(directory, images=None, split=None, format=None))
    except NoLabelsError:
        return False


def find_supports(
    model: Model,
    paths: Sequence[Path],
    labels: Dataset | None,
    *,
    names: Iterable[str],
    sketches: Mapping[str, PathLike] | None,
    shots: int | None,
    max_images: int | None = None,
    sketch_model: PathLike | None = None,
) -> Examples:
    """Apply `find_examples` for learning. `shots` limits `labels` too.

    At least one name must match, or be that of a class of `labels`.
    """
    if labels is not None and shots is not None:
        labels = sample_shots(labels, shots, np.random.default_rng(model.settings.seed))
    examples = find_examples(
        model,
        paths,
        names.split(",") if isinstance(names, str) else list(names),
        sketches,
        labels=labels,
        max_image_count=MAX_IMAGE_COUNT if max_images is None else max_images,
        examples_per_class=EXAMPLES_PER_CLASS if shots is None else shots,
        sketch_model=sketch_model,
    )
    matches = match_classes(examples.unmatched_names, labels.classes if labels else [])
    if not examples.dataset.classes and all(match is None for match in matches):
        raise DatasetError(
            f"Found no example of {format_list(map(repr, examples.unmatched_names))}, so nothing "
            "was learned. Pass other images or names, or label a few boxes."
        )
    return examples
