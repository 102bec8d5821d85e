"""Proposal generation, classification, NMS and score calibration for one batch of features."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from detfs.bundle.model import Model
from detfs.metrics.calibration import apply_platt_scaling
from detfs.modeling.backbones.frozen_vit import Features
from detfs.modeling.faster_rcnn import Candidates, FasterRCNN
from detfs.modeling.nms import (
    MIN_SCORE,
    DetectionTensors,
    penalize_contained_boxes,
    select_detections,
)
from detfs.modeling.ood_scorer import compute_ood_weight


@torch.no_grad()
def detect_objects(model: Model, features: Features) -> list[DetectionTensors]:
    """Return each image's detections in input pixels, with raw scores and no OOD check."""
    return compute_raw_detections(model, _run_networks(model, features))


def _run_networks(model: Model, features: Features) -> list[Candidates]:
    features, count = features.to(model.runtime.device), model.settings.predict.proposals
    with model.runtime.autocast():
        return [network(features, count=count) for network in model.networks]


@torch.no_grad()
def generate_proposals(model: Model, features: Features) -> list[Candidates]:
    """Return each network's proposals, with their OOD margins."""
    return [
        add_ood_margins(model, features, proposals) for proposals in _run_networks(model, features)
    ]


def add_ood_margins(model: Model, features: Features, proposals: Candidates) -> Candidates:
    if model.ood_scorer is None:
        return proposals
    embeddings = model.embed_boxes(features, proposals.boxes)
    margins = model.ood_scorer(embeddings, model.settings.predict.tolerance)
    return replace(proposals, frozen_embeddings=embeddings, ood_margins=margins)


def embed_image(model: Model, features: Features) -> Tensor:
    """Return the (D,) embedding of one whole image."""
    return model.embed_boxes(features, torch.tensor([[[0.0, 0.0, *features.size]]]))[0, 0]


def classify_proposals(
    network: FasterRCNN,
    proposals: Candidates,
    *,
    nms_iou: float,
    min_score: Tensor | float = MIN_SCORE,
) -> list[DetectionTensors]:
    """Return each image's detections. `proposals` must cover only the classes of `network`."""
    scores = network.score_regions(proposals)
    if proposals.ood_margins is not None:
        scores = scores * compute_ood_weight(proposals.ood_margins)
    if proposals.transductive_scores is not None:
        scores = scores * proposals.transductive_scores
    results = [
        select_detections(boxes, image_scores, nms_iou=nms_iou, min_score=min_score)
        for boxes, image_scores in zip(proposals.boxes.cpu(), scores.cpu(), strict=True)
    ]
    if not network.may_suppress_parts:
        return results
    class_mask = network.part_suppression_mask.cpu()
    return [penalize_contained_boxes(detections, class_mask) for detections in results]


@torch.no_grad()
def compute_raw_detections(
    model: Model, proposals_by_network: Sequence[Candidates], min_score: Tensor | float = MIN_SCORE
) -> list[DetectionTensors]:
    results_by_network = []
    for (class_offset, network), proposals in zip(
        model.iter_networks_with_class_offsets(), proposals_by_network, strict=True
    ):
        proposals = proposals.select_classes(
            slice(class_offset, class_offset + network.class_count)
        )
        results = classify_proposals(
            network, proposals, nms_iou=model.settings.predict.nms_iou, min_score=min_score
        )
        results_by_network.append(
            [detections._replace(labels=class_offset + detections.labels) for detections in results]
        )
    return [
        DetectionTensors.concatenate(chunks) for chunks in zip(*results_by_network, strict=True)
    ]


def postprocess_detections(
    model: Model, proposals_by_network: Sequence[Candidates], min_score: Tensor | float = MIN_SCORE
) -> DetectionTensors:
    """Return one image's detections with calibrated scores. `min_score` is a raw score."""
    (detections,) = compute_raw_detections(model, proposals_by_network, min_score)
    return detections._replace(scores=calibrate_scores(model, detections.scores, detections.labels))


def find_muted_detections(
    model: Model, proposals_by_network: Sequence[Candidates]
) -> DetectionTensors:
    """Return one image's detections that the OOD check down-weights, at their original scores."""
    unmuted = []
    for proposals in proposals_by_network:
        if proposals.ood_margins is None:  # The model has no OOD scorer.
            return DetectionTensors(
                torch.zeros(0, 4), torch.zeros(0), torch.zeros(0, dtype=torch.long)
            )
        is_muted = (compute_ood_weight(proposals.ood_margins) < 1).float()
        score_factors = is_muted
        if proposals.transductive_scores is not None:
            score_factors = score_factors * proposals.transductive_scores
        unmuted.append(replace(proposals, ood_margins=None, transductive_scores=score_factors))
    return postprocess_detections(model, unmuted)


def calibrate_scores(model: Model, raw_scores: Tensor, labels: Tensor) -> Tensor:
    slopes, biases = model.calibration_parameters[labels].unbind(1)
    return apply_platt_scaling(raw_scores, slope=slopes, bias=biases)
