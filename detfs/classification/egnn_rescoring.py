"""Rescoring a batch of detections with a transductive EGNN, or with its `GraphPrototypes`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.bundle.model import Model
from detfs.classification.encoders import FrozenEncoder
from detfs.classification.methods.base import Method, Supports
from detfs.classification.methods.egnn import EGNN
from detfs.classification.prediction import TRANSDUCTIVE_BATCH_SIZE
from detfs.classification.serialization import load_classifier
from detfs.errors import ConfigError, ModelError
from detfs.filesystem import get_path_type
from detfs.inference.open_set import get_box_embeddings
from detfs.inference.postprocessing import postprocess_detections
from detfs.inference.predictor import TileProposals
from detfs.inference.transduction import Refiner, update_representatives
from detfs.modeling import box_ops
from detfs.modeling.nms import DUPLICATE_IOU, DetectionTensors, select_unmatched_detections

MIN_NODE_SCORE = 0.1  # a detection with a lower score is not a graph node
ODDS_EXPONENT = 0.5  # a score is multiplied by EGNN's odds against the best class, to this power


def get_refiner(model: Model, name: str) -> Refiner:
    """The refiner for `name`, which is "representatives" or the path of a trained EGNN."""
    if name == "representatives":
        return update_representatives
    if get_path_type(path := Path(name).expanduser(), error_class=ModelError) != "file":
        raise ConfigError(
            f"Cannot refine by {name!r}. Set `refine` to 'representatives', or to the file of an "
            "EGNN that tools/train_classifier.py has trained."
        )
    return _load_egnn_refiner(model, path)


def _load_egnn_refiner(model: Model, path: Path) -> Refiner:
    classifier = load_classifier(path, device=str(model.runtime.device), overrides=())
    is_backbone_compatible = (
        isinstance(classifier.encoder, FrozenEncoder)
        and classifier.encoder.backbone.checksum == model.backbone.checksum
    )
    is_trained_egnn = isinstance(classifier.method, EGNN) and classifier.is_method_trained
    if not (is_trained_egnn and is_backbone_compatible):
        raise ModelError(
            f"{path} is not an EGNN that was trained on this detector's backbone. Train one with "
            "tools/train_classifier.py method=graph-prototypes-transductive."
        )
    scorer = model.ood_scorer
    if scorer is None or not scorer.has_supports.all() or len(model.classes) < 2:
        raise ModelError(
            "EGNN needs a detector with at least 2 classes, all learned with `detfs learn`."
        )
    max_shots = max(1, classifier.method.max_supports // len(model.classes))
    valid_mask = scorer.image_ids[:, :max_shots] >= 0
    embeddings = scorer.support_embeddings[:, :max_shots][valid_mask]
    one_hot_labels = F.one_hot(valid_mask.nonzero()[:, 0]).to(embeddings)
    method = classifier.replace_method("egnn-transductive").method
    return partial(_rescore_tiles, method, Supports(embeddings[None], one_hot_labels[None]))


@torch.no_grad()
def _rescore_tiles(
    method: Method,
    supports: Supports,
    model: Model,
    tiles: Sequence[TileProposals],
    _: Sequence[DetectionTensors],
) -> tuple[Model, Sequence[TileProposals]]:
    node_boxes, node_embeddings = [], []
    for tile in tiles:
        detections = postprocess_detections(model, tile.proposals)
        detections = detections.select_boxes(detections.scores >= MIN_NODE_SCORE)
        boxes = select_unmatched_detections(detections, detections.boxes[:0]).boxes
        node_boxes.append(boxes.to(supports.features.device))
        node_embeddings.append(get_box_embeddings(model, tile.proposals, boxes, centered=False))
    queries = torch.cat(node_embeddings).to(supports.features)
    logits = queries.new_zeros(len(queries), len(model.classes))
    # Consecutive images tend to be similar, so the graphs take interleaved detections.
    graph_count = math.ceil(len(queries) / TRANSDUCTIVE_BATCH_SIZE)
    for start in range(graph_count):
        logits[start::graph_count] = method(supports, queries[None, start::graph_count])[0]
    factors = (ODDS_EXPONENT * (logits - logits.amax(1, keepdim=True))).exp()
    tile_factors = factors.split([len(boxes) for boxes in node_boxes])
    return model, list(map(_apply_score_factors, tiles, node_boxes, tile_factors, strict=True))


def _apply_score_factors(tile: TileProposals, node_boxes: Tensor, factors: Tensor) -> TileProposals:
    """Assign each proposal the (C,) `factors` row of the node that it duplicates, or ones."""
    factors, rescored = F.pad(factors, (0, 0, 1, 0), value=1), []
    for proposals in tile.proposals:
        iou = box_ops.compute_iou(proposals.boxes[..., None, :], node_boxes)
        node_indices = F.pad(iou, (1, 0), value=DUPLICATE_IOU).argmax(2)
        rescored.append(replace(proposals, transductive_scores=factors[node_indices]))
    return replace(tile, proposals=rescored)
