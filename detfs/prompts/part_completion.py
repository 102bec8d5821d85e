"""Extending the examples that show only a part of an object to the whole object.

Heads that were not trained on a class propose its parts, such as a wheel, and a name matches those
too. A detector that is imprinted from the parts localizes by similarity, and finds whole objects.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detfs.bundle.model import Model
from detfs.data.images import load_image
from detfs.data.in_memory import dataset_from_memory
from detfs.fewshot.pipeline import learn
from detfs.inference.predictor import PredictOptions, predict_images
from detfs.metrics.iou import compute_pairwise_iou
from detfs.metrics.matching import MATCH_IOU
from detfs.prompts.region_index import RegionIndex
from detfs.structures import Detections

MIN_PART_IOA = 0.5  # of an example, in the detection that replaces it
MIN_SCORE_RATIO = 2.0  # to the example's own detection; a group scores about as its members do


def complete_parts(model: Model, index: RegionIndex, names: Mapping[int, str]) -> Tensor:
    """Return `index.boxes`, with each part among the examples replaced by its whole object.

    `names` has the class name of each region that is an example.
    """
    regions_by_image: dict[int, list[int]] = {}
    for region in names:
        regions_by_image.setdefault(int(index.image_indices[region]), []).append(region)
    paths = [index.paths[image_index] for image_index in regions_by_image]
    groups, boxes = list(regions_by_image.values()), index.boxes.numpy().copy()
    supports = dataset_from_memory(
        paths, [boxes[group] for group in groups], [[names[r] for r in group] for group in groups]
    )
    # At the scale of the index, the backbone's features are in the cache.
    learn_settings = replace(
        model.settings.learn, class_maps=False, tokens=model.scale.tokens, zoom=model.scale.zoom
    )
    model = replace(model.drop_classes(), settings=replace(model.settings, learn=learn_settings))
    model = learn(model, supports, finetune=False, is_preview=True)
    results = predict_images(
        model, map(load_image, paths), PredictOptions(threshold=0), prefetch=True
    )
    for group, detections in zip(groups, results, strict=True):
        for region in group:
            boxes[region] = find_whole_object(boxes[region], detections[names[region]])
    return torch.from_numpy(boxes)


def find_whole_object(box: NDArray[np.float32], detections: Detections) -> NDArray[np.float32]:
    """Return the best detection around `box` if it scores far above `box`, and otherwise `box`."""
    is_same = compute_pairwise_iou(box, detections.boxes)[0] > MATCH_IOU
    is_around = compute_pairwise_iou(box, detections.boxes, is_crowd=True)[0] > MIN_PART_IOA
    scores = detections.scores * is_around
    if scores.max(initial=0) <= MIN_SCORE_RATIO * detections.scores[is_same].max(initial=0):
        return box
    return np.asarray(detections.boxes[scores.argmax()], np.float32)
