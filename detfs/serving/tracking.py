"""Following detected objects through the frames of one video, with Norfair."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import norfair
import numpy as np
from numpy.typing import NDArray

from detfs.data.pixels import Pixels
from detfs.metrics.iou import compute_pairwise_iou
from detfs.structures import Detections

MIN_DETECTED_FRAMES = 3  # An object gets an id, and is counted, once it has this many detections.
MAX_MISSED_FRAMES = 15
MIN_IOU = 0.2  # between a detection and the predicted box of its track

_MOTION_IMAGE_SIDE = 256
_MIN_MOTION_RESPONSE = 0.1  # Below it, the phase correlation's peak is noise.

type Line = Sequence[float]  # x1, y1, x2 and y2, in image pixels


@dataclass(eq=False)
class Track:
    first_frame: int | None
    last_frame: int | None
    center: NDArray[np.float32]  # (2,) of the latest detection
    track_id: int | None = None
    label_counts: Counter[str] = field(default_factory=Counter)
    # By label, the highest score and the box that had it.
    best_detections: dict[str, tuple[float, NDArray[np.float32]]] = field(default_factory=dict)
    net_crossing_count: int = 0  # forward minus backward, so that jitter on the line cancels
    muted_count: int = 0  # the frames in which the OOD check muted its detection

    @property
    def label(self) -> str:
        return self.label_counts.most_common(1)[0][0]

    @property
    def is_transient(self) -> bool:
        """Whether it has too few detections to be counted without the muted ones."""
        return self.label_counts.total() < MIN_DETECTED_FRAMES


class ObjectTracker:
    """Associates detections by IoU, whatever their class, after compensating global motion.

    The OOD check depends on what else is in view, so it can mute an object in most frames of a
    pan. Muted detections therefore extend a track, but a track of those alone is never reported.
    """

    def __init__(self, line: Line | None = None) -> None:
        self._line = line
        self._tracker = norfair.Tracker(
            "iou",
            1 - MIN_IOU,
            hit_counter_max=MAX_MISSED_FRAMES,
            initialization_delay=0,
            past_detections_length=0,
            # A wide prior on the velocity lets the second detection determine it.
            filter_factory=norfair.OptimizedKalmanFilterFactory(vel_variance=50),
        )
        # Norfair's IoU logs a warning whenever the predicted box of a lost track has collapsed.
        self._tracker.distance_function = norfair.VectorizedDistance(
            lambda boxes, predicted_boxes: 1 - compute_pairwise_iou(boxes, predicted_boxes)
        )
        self._tracks: dict[norfair.TrackedObject, Track] = {}
        self._track_ids = itertools.count(1)
        self._previous_image: NDArray[np.float32] | None = None
        self._offset = np.zeros(2)  # the cumulative translation of the image content

    @property
    def active_tracks(self) -> list[Track]:
        return [track for track in self._tracks.values() if track.label_counts]

    def update(
        self, frame_index: int | None, pixels: Pixels, detections: Detections
    ) -> list[Track]:
        """Return the track of each detection."""
        self._offset = self._offset + self._estimate_translation(pixels)
        boxes = np.concatenate([detections.boxes, _select_muted_boxes(detections)])
        candidates = [
            norfair.Detection(box.astype(float).reshape(2, 2), data=index)
            for index, box in enumerate(boxes)
        ]
        transformation = norfair.TranslationTransformation(self._offset)
        self._tracker.update(candidates, coord_transformations=transformation)
        tracks_by_index = {}
        for tracked_object in self._tracker.tracked_objects:
            if tracked_object.last_detection.age != tracked_object.age:  # missed in this frame
                continue
            index = tracked_object.last_detection.data
            # Norfair would drop a new track after two missed frames.
            tracked_object.hit_counter = MAX_MISSED_FRAMES
            center = boxes[index].reshape(2, 2).mean(axis=0)
            track = self._tracks.setdefault(tracked_object, Track(frame_index, frame_index, center))
            if self._line is not None:
                track.net_crossing_count += _compute_crossing(self._line, track.center, center)
            track.center, track.last_frame = center, frame_index
            if index < len(detections):
                _add_detection(track, detections, index)
                tracks_by_index[index] = track
            else:
                track.muted_count += 1
            is_confirmed = track.label_counts.total() + track.muted_count >= MIN_DETECTED_FRAMES
            if track.track_id is None and track.label_counts and is_confirmed:
                track.track_id = next(self._track_ids)
        return [tracks_by_index[index] for index in range(len(detections))]

    def pop_ended_tracks(self) -> list[Track]:
        """Remove and return the tracks that can no longer be matched."""
        alive_objects = set(self._tracker.tracked_objects)
        tracks = [self._tracks.pop(key) for key in list(self._tracks) if key not in alive_objects]
        return [track for track in tracks if track.label_counts]

    def _estimate_translation(self, pixels: Pixels) -> NDArray[np.float64]:
        """Return the dominant (x, y) motion since the previous frame, as of a belt or a pan."""
        size = (_MOTION_IMAGE_SIDE, _MOTION_IMAGE_SIDE)
        gray_image = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
        image = cv2.resize(gray_image, size, interpolation=cv2.INTER_AREA).astype(np.float32)
        image = (image - image.mean()) * cv2.createHanningWindow(size, cv2.CV_32F)
        previous_image, self._previous_image = self._previous_image, image.astype(np.float32)
        if previous_image is None:
            return np.zeros(2)
        shift, response = cv2.phaseCorrelate(previous_image, self._previous_image)
        if not response >= _MIN_MOTION_RESPONSE:
            return np.zeros(2)
        return np.array(shift) * pixels.shape[1::-1] / _MOTION_IMAGE_SIDE


def _select_muted_boxes(detections: Detections) -> NDArray[np.float32]:
    """The muted boxes that could not take the track of a detection."""
    if detections.muted is None:
        return detections.boxes[:0]
    ious = compute_pairwise_iou(detections.muted.boxes, detections.boxes)
    return detections.muted.boxes[(ious < MIN_IOU).all(1)]


def _add_detection(track: Track, detections: Detections, index: int) -> None:
    label, score = detections.labels[index], float(detections.scores[index])
    if not track.label_counts[label] or score > track.best_detections[label][0]:
        track.best_detections[label] = score, detections.boxes[index]
    track.label_counts[label] += 1


def _compute_crossing(line: Line, start: NDArray[np.float32], end: NDArray[np.float32]) -> int:
    """Return 1 for a move across `line` from its right to its left, -1 for the reverse, else 0.

    The sides are as seen from its first point, so a line drawn downwards counts rightwards as 1.
    """
    first_point, second_point = np.reshape(line, (2, 2))
    if _is_left_of(start, end, first_point) == _is_left_of(start, end, second_point):
        return 0  # The move passes beyond an end of the segment.
    was_left, is_left = (_is_left_of(first_point, second_point, point) for point in (start, end))
    return is_left - was_left


def _is_left_of(
    start: NDArray[np.floating], end: NDArray[np.floating], point: NDArray[np.floating]
) -> bool:
    (direction_x, direction_y), (x, y) = end - start, point - start
    return bool(direction_y * x > direction_x * y)  # The y axis points down.
