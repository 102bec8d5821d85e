"""From any image source to final results: prediction, class selection, rules and masks."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from detfs.bundle.model import Model
from detfs.data.class_names import select_class_names
from detfs.data.images import ChannelOrder, ImageInput, is_image_batch, load_image
from detfs.data.paths import normalize_name
from detfs.data.pixels import Pixels
from detfs.errors import ConfigError
from detfs.inference.class_selection import check_rule_classes, omit_classes
from detfs.inference.predictor import PredictOptions, predict_images
from detfs.inference.streaming import open_image_stream, predict_stream
from detfs.inference.transduction import Refiner, predict_transductively
from detfs.inference.verdicts import apply_rules
from detfs.io.inputs import PathLike
from detfs.structures import UNKNOWN, Detections
from detfs.verdict_rules import Region

type MaskFunction = Callable[[Detections, Pixels], Detections]


def list_result_labels(
    model: Model, classes: Iterable[str] | None, exclude: Iterable[str] | None, *, unknown: bool
) -> list[str]:
    """Return the labels that `stream_results` can yield with these options."""
    names = select_class_names(model.classes, classes, exclude, "The detector")
    check_rule_classes(model.rules, set(model.classes) - set(names))
    return names + [UNKNOWN] * (unknown or model.detects_anomalies)


def stream_results(
    model: Model,
    images: Iterable[ImageInput] | PathLike,
    *,
    threshold: float | None = None,
    region: Region | None = None,
    unknown: bool = False,
    classes: Iterable[str] | None = None,
    exclude: Iterable[str] | None = None,
    channel_order: ChannelOrder = "rgb",
    prefetch: bool | None = None,
    refiner: Refiner | None = None,
    add_masks: MaskFunction | None = None,
) -> Iterator[Detections]:
    """Validate the options, and return the lazy results. See `Detector.stream`."""
    if unknown and UNKNOWN in map(normalize_name, model.classes):
        raise ConfigError("The detector has a class named 'unknown'. Rename that class first.")
    if refiner is not None and add_masks is not None:  # It would retain 1,000 images.
        raise ConfigError("`refine` and `masks` cannot be combined. Omit one of them.")
    rules = model.rules.override(region=region)
    omitted = set(model.classes) - set(list_result_labels(model, classes, exclude, unknown=False))
    items, is_prefetched = open_image_stream(images, prefetch=prefetch, channel_order=channel_order)
    options = PredictOptions(threshold, unknown, anomalies=True, region=rules.region)

    def predict(images: Iterator[Pixels]) -> Iterator[Detections]:
        if refiner is None:
            results = predict_images(model, images, options, prefetch=is_prefetched)
        else:
            results = predict_transductively(model, images, options, refiner)
        return (apply_rules(omit_classes(result, omitted), rules) for result in results)

    def predict_with_masks(images: Iterator[Pixels]) -> Iterator[Detections]:
        assert add_masks is not None
        pending_images: deque[Pixels] = deque()

        def retain_image(pixels: Pixels) -> Pixels:
            pending_images.append(pixels)
            return pixels

        results = predict(map(retain_image, images))
        return (add_masks(result, pending_images.popleft()) for result in results)

    results = predict_stream(
        predict if add_masks is None else predict_with_masks,
        items,
        region=rules.region,
        is_batched=is_prefetched or refiner is not None,
    )
    return (replace(result, rules=rules) for result in results)  # for the unreadable images


def predict_one_or_many(
    stream: Callable[..., Iterator[Detections]], images: Any, channel_order: ChannelOrder
) -> Detections | list[Detections]:
    """Apply `stream` to a list, or to one image, which raises `ImageError` if it is unreadable."""
    if is_image_batch(images):
        return list(stream(list(images), channel_order=channel_order))
    detections = next(stream([load_image(images, channel_order)]))
    is_path = isinstance(images, str | os.PathLike)
    return replace(detections, source=Path(images)) if is_path else detections
