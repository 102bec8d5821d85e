"""The data structures that modules exchange. Boxes are absolute xyxy in image pixels."""

import copy
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from detfs.errors import ConfigError
from detfs.masks import Mask
from detfs.verdict_rules import VerdictRules

if TYPE_CHECKING:
    from PIL.Image import Image

NO_CLASS = -1
"""The label of an ignored region that belongs to none of the dataset's classes."""

UNKNOWN = "unknown"
"""The label of an object that belongs to none of a detector's classes."""

ANOMALY_THRESHOLD = 0.5
"""The anomaly score from which a part fails. Learning and calibration scale the scores to it."""

MAX_REPR_ITEMS = 8


def format_items(items: Sequence[str]) -> str:
    """Join the first `MAX_REPR_ITEMS` of `items`, for a repr."""
    return ", ".join([*items[:MAX_REPR_ITEMS], *["..."] * (len(items) > MAX_REPR_ITEMS)])


def select_box_fields[T](container: T, field_names: Iterable[str], index: Any) -> T:
    """Copy a dataclass or named tuple, applying `index` to each field in `field_names`.

    A field is an array, a tensor, a list or `None`. `index` is a slice, a mask or an index array.
    """

    def select_rows(values: Any) -> Any:
        if isinstance(values, list):
            return [values[row] for row in np.arange(len(values))[index]]
        return None if values is None else values[index]

    changes = {name: select_rows(getattr(container, name)) for name in field_names}
    return copy.replace(container, **changes)  # type: ignore[arg-type]


class BoxContainer:
    """The base class of dataclasses whose `PER_BOX_FIELDS` have one row per box."""

    __slots__ = ()
    PER_BOX_FIELDS: ClassVar[tuple[str, ...]]

    def select_boxes(self, index: Any) -> Self:
        """Return a copy with the boxes that a slice, a mask or an index array selects."""
        return select_box_fields(self, self.PER_BOX_FIELDS, index)


class LabelList(list[str]):
    """A list of class names that also acts as an array: `labels == "dent"` is a mask."""

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return np.array([label == other for label in self], np.bool_)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice | list) or np.ndim(index):
            return LabelList(np.array(self, object)[index])
        return super().__getitem__(index)

    __hash__ = None


class Detection(NamedTuple):
    """One row of `Detections`."""

    box: NDArray[np.float32]  # (4,)
    score: float
    label: str


@dataclass(frozen=True, eq=False, repr=False)
class Detections(BoxContainer):
    """The objects detected in one image, in descending order of score."""

    PER_BOX_FIELDS = ("boxes", "scores", "labels", "embeddings", "masks")

    boxes: NDArray[np.float32]  # (N, 4)
    scores: NDArray[np.float32]  # (N,) in [0, 1]
    labels: list[str]  # (N,) class names
    embeddings: NDArray[np.float32] | None = None  # (N, D) unit vectors, with `unknown=True`
    classes: tuple[str, ...] | None = None  # every label that the detector could return
    review_reason: str | None = None  # why the image is out of distribution, if it is
    muted: Detections | None = None  # down-weighted as out of distribution; original scores
    rules: VerdictRules | None = None  # of the detector; `verdict` applies them
    anomaly_score: float | None = None  # in [0, 1), for a detector that learned good parts
    anomaly_map: NDArray[np.float32] | None = None  # (h, w) scores on a grid that spans the image
    error: str | None = None  # why the image could not be read; the verdict is then "unreadable"
    source: Path | NDArray[np.uint8] | None = None  # the file, or the RGB pixels
    frame_index: int | None = None  # in a video or a multi-page file
    image_size: tuple[int, int] | None = None  # (width, height)
    masks: list[Mask] | None = None  # (N,) with `masks=True`

    def __post_init__(self) -> None:
        count = len(self.labels)
        if self.boxes.shape != (count, 4) or self.scores.shape != (count,):
            raise ValueError(
                f"{count} labels need boxes of shape ({count}, 4) and scores of shape "
                f"({count},), not {self.boxes.shape} and {self.scores.shape}."
            )
        object.__setattr__(self, "labels", LabelList(self.labels))

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Detection]:
        return map(Detection, self.boxes, self.scores.tolist(), self.labels, strict=True)

    def __getitem__(
        self, index: int | slice | str | Sequence[int] | Sequence[str] | NDArray[Any]
    ) -> Detections:
        """Select rows by index, slice, mask or class names. The arrays are copied."""
        key: Any = [index] if isinstance(index, str) else index
        if isinstance(key, list | tuple | set) and all(isinstance(item, str) for item in key):
            return self.select_classes(key)
        return self.select_boxes(np.atleast_1d(np.arange(len(self))[key]))

    def __repr__(self) -> str:
        counts = [f"{name!r}: {count}" for name, count in Counter(self.labels).most_common()]
        details = {
            "source": str(self.source) if isinstance(self.source, Path) else None,
            "frame_index": self.frame_index,
            "error": self.error,
            "review_reason": None if self.error else self.review_reason,
        }
        fields = "".join(
            f", {key}={value!r}" for key, value in details.items() if value is not None
        )
        return f"Detections({{{format_items(counts)}}}{fields})"

    @property
    def class_id(self) -> NDArray[np.int64]:
        """(N,) each label's index in `classes` or, without those, among the sorted labels."""
        names = self.classes or sorted(set(self.labels))
        indices = {name: index for index, name in enumerate(names)}
        return np.array([indices[label] for label in self.labels], np.int64)

    def select_classes(self, names: Iterable[str]) -> Detections:
        """Keep the detections of the classes in `names`, and likewise the muted ones."""
        selected_names = set(names)
        if self.classes and (unknown_names := selected_names - set(self.classes)):
            raise ConfigError(
                f"The detector has no class {min(unknown_names)!r}. It has "
                f"{format_items([repr(name) for name in self.classes])}."
            )
        keep_mask = np.array([label in selected_names for label in self.labels], np.bool_)
        muted = None if self.muted is None else self.muted.select_classes(selected_names)
        return replace(self.select_boxes(keep_mask), muted=muted)

    def plot(self, image: Any = None) -> Image:
        """Draw the boxes on `image`, by default on `source`. A notebook displays the result."""
        from detfs.io.plotting import plot_detections  # slow to import

        return plot_detections(self, image)

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write a COCO file (.json), or the result of `plot` (.jpg or .png)."""
        from detfs.io.plotting import save_detections

        save_detections(self, Path(path).expanduser(), force=force)

    def to_pandas(self) -> Any:
        """Return a `pandas.DataFrame` with one row per detection. Requires pandas."""
        import pandas

        corners = dict(zip(("x_min", "y_min", "x_max", "y_max"), self.boxes.T, strict=True))
        labels = np.array(self.labels, str)
        table = pandas.DataFrame(
            {**corners, "score": self.scores, "class_id": self.class_id, "label": labels}
        )
        return table.join(pandas.DataFrame([mask.get_measurements() for mask in self.masks or ()]))

    def to_supervision(self) -> Any:
        """Return a `supervision.Detections`. Requires supervision."""
        import supervision

        return supervision.Detections(
            xyxy=self.boxes.copy(),
            mask=np.stack([mask.to_array() for mask in self.masks]) if self.masks else None,
            confidence=self.scores.copy(),
            class_id=self.class_id,
            data={"class_name": np.array(self.labels, str)},
        )


@dataclass(frozen=True)
class Prediction:
    """A classifier's result for one image."""

    label: str  # a class name, or UNKNOWN if the image is far from every class
    confidence: float  # the probability of `nearest`, given that the image is of a known class
    nearest: str  # the most probable class


@dataclass(frozen=True)
class Suggestion:
    """An image that active learning selected for annotation."""

    picture: Path
    found: Detections  # the model's predictions, for the annotator to correct


@dataclass(frozen=True, eq=False, slots=True)
class LabeledImage(BoxContainer):
    """One image and its annotations. The constructor does not open the image file."""

    PER_BOX_FIELDS = ("boxes", "labels", "ignored", "unreviewed", "scores")

    source: Path | NDArray[np.uint8]  # a file, or (H, W, 3) RGB pixels
    name: str  # the image's name in the label file
    size: tuple[int, int] | None  # the (width, height) that the boxes refer to, if declared
    boxes: NDArray[np.float32]  # (N, 4)
    labels: NDArray[np.int64]  # (N,) indices into the dataset's classes, or NO_CLASS
    ignored: NDArray[np.bool_]  # (N,) crowd, difficult or excluded: neither shot nor background
    id: int | str | None = None  # the COCO image id, which result lists refer to
    domain_shift: Callable[[NDArray[np.uint8]], NDArray[np.uint8]] | None = None  # applied on load
    rejected_boxes: NDArray[np.float32] | None = None  # (M, 4) confirmed false positives
    incomplete: bool = False  # may contain objects that have no box, so it is never background
    unreviewed: NDArray[np.bool_] | None = None  # (N,) the ignored boxes that a model proposed
    scores: NDArray[np.float32] | None = None  # (N,) of a model's boxes, otherwise NaN

    def get_unreviewed_mask(self) -> NDArray[np.bool_]:
        return np.zeros(len(self.labels), np.bool_) if self.unreviewed is None else self.unreviewed

    def get_scores(self) -> NDArray[np.float32]:
        return np.full(len(self.labels), np.nan, np.float32) if self.scores is None else self.scores

    def get_rejected_boxes(self) -> NDArray[np.float32]:
        return self.boxes[:0] if self.rejected_boxes is None else self.rejected_boxes

    def get_score(self, box_index: int) -> float | None:
        """Return a box's score as its shortest decimal, or None if it has no score."""
        if self.scores is None or not np.isfinite(self.scores[box_index]):
            return None
        return float(str(self.scores[box_index]))

    def get_model_mask(self) -> NDArray[np.bool_]:
        """Mask the boxes that a model proposed. Some tools give ground truth a score of 1."""
        return self.get_unreviewed_mask() | (self.get_scores() < 1)


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Labeled images and their class names."""

    images: list[LabeledImage]
    classes: list[str]  # unique
    origin: str = "the data"  # the dataset's name in messages
    validation_issues: list[str] = field(default_factory=list)  # repaired or dropped on reading
    label_files: list[Path] = field(default_factory=list)
    class_ids: dict[int | str, str] = field(default_factory=dict)  # COCO ids or synsets, to names
    split: str | None = None  # the split that the labels were read from

    def __len__(self) -> int:
        return len(self.images)

    def __bool__(self) -> bool:
        return True  # `if dataset` tests for None, whatever the length.

    def __repr__(self) -> str:
        box_counts = zip(self.classes, self.count_boxes_per_class().tolist(), strict=True)
        boxes = format_items([f"{name!r}: {count}" for name, count in box_counts])
        return f"Dataset(images={len(self)}, boxes={{{boxes}}})"

    def get_category_ids(self) -> dict[str, int]:
        """Map class names to the integer ids in the label file. Merged classes use the first id."""
        class_names = set(self.classes)
        return {
            name: int(category_id)
            for category_id, name in reversed(self.class_ids.items())
            if name in class_names and str(category_id).removeprefix("-").isdecimal()
        }

    def count_boxes_per_class(self) -> NDArray[np.int64]:
        """Return the (C,) box counts, excluding ignored boxes."""
        labels = [image.labels[~image.ignored] for image in self.images]
        return np.bincount(
            np.concatenate([np.empty(0, np.int64), *labels]), minlength=len(self.classes)
        )
