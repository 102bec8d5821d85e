"""Running a model on labeled images while recording the internals that explain its errors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from detfs.bundle.model import Model
from detfs.bundle.replay_buffer import compute_round_robin_order
from detfs.data.images import apply_exif_orientation, load_labeled_image
from detfs.data.pixels import Pixels
from detfs.evaluation.error_analysis import DetectionErrors, ErrorAnalysisData
from detfs.inference.postprocessing import calibrate_scores
from detfs.inference.predictor import (
    PredictOptions,
    TileDetections,
    TileProposals,
    map_tiles,
    postprocess_image,
    postprocess_tile,
)
from detfs.metrics.iou import compute_pairwise_iou
from detfs.metrics.matching import MATCH_IOU, BoxTable, Matches
from detfs.modeling.backbones.frozen_vit import Features
from detfs.structures import Dataset, Detections
from detfs.training.loop import track_progress

MAX_SUPPORTS = 400


@dataclass(frozen=True)
class _ImageRecord:
    """The box embeddings and proposals of one image, in image coordinates."""

    boxes: NDArray[np.float32]  # ground truth, and detections above the lowest threshold
    embeddings: NDArray[np.float32]
    proposal_boxes: NDArray[np.float32]
    quality: NDArray[np.float32]


class ErrorAnalyzer:
    """Detects without a threshold in `images`, which are the pixels of `ground_truth`."""

    def __init__(
        self,
        model: Model,
        ground_truth: Dataset,
        thresholds: Mapping[str, float],
        images: Iterable[Pixels],
    ) -> None:
        self._model, self._ground_truth, self._thresholds = model, ground_truth, thresholds
        self._min_threshold = min(thresholds.values())
        self._records: list[_ImageRecord] = []
        self.results: list[Detections] = []
        for tile_results in map_tiles(model, images, self._process_tile, prefetch=True):
            tiles, tile_records = zip(*tile_results, strict=True)
            self.results.append(
                postprocess_image(model, tiles, PredictOptions(threshold=0, anomalies=True))
            )
            columns = zip(
                *(vars(tile_record).values() for tile_record in tile_records), strict=True
            )
            self._records.append(_ImageRecord(*map(np.concatenate, columns)))

    def _process_tile(
        self, tile_proposals: TileProposals, features: Features
    ) -> tuple[TileDetections, _ImageRecord]:
        tile_detections, tile = (
            postprocess_tile(self._model, tile_proposals, PredictOptions(threshold=0)),
            tile_proposals.tile,
        )
        gt_boxes = apply_exif_orientation(
            self._ground_truth.images[tile_proposals.image_index]
        ).boxes
        detected_boxes = tile_detections.detections.boxes[
            tile_detections.detections.scores >= self._min_threshold
        ].numpy()
        boxes = np.concatenate([gt_boxes[tile.is_assigned_to_tile(gt_boxes)], detected_boxes])
        proposal_boxes = (
            torch.cat([candidates.boxes[0] for candidates in tile_proposals.proposals])
            .cpu()
            .numpy()
        )
        quality = (
            torch.cat([candidates.max_scores[0] for candidates in tile_proposals.proposals])
            .float()
            .cpu()
            .numpy()
        )
        embeddings = self._embed_boxes(features, tile.to_input_coordinates(boxes))
        return tile_detections, _ImageRecord(
            boxes, embeddings, tile.to_image_coordinates(proposal_boxes), quality
        )

    @torch.no_grad()
    def _embed_boxes(self, features: Features, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the concatenated, normalized embeddings of `boxes` in all networks."""
        runtime = self._model.runtime
        # Append a dummy box, because RoI pooling needs at least one.
        padded_boxes = torch.tensor(np.vstack([boxes, [0, 0, 1, 1]]), dtype=torch.float32)
        features, padded_boxes = features.to(runtime.device), padded_boxes[None].to(runtime.device)
        with runtime.autocast():
            chunks = [
                network.embed_boxes(features, padded_boxes)[0, :-1]
                for network in self._model.networks
            ]
        return F.normalize(torch.cat(chunks, dim=1).float(), dim=1).cpu().numpy()

    def build_analysis_data(self, matches: Matches, errors: DetectionErrors) -> ErrorAnalysisData:
        model, crops = self._model, self._model.replay_buffer.crops
        model.replay_buffer.warn_if_crops_missing("the report shows no nearest supports")
        crops = [
            crops[index]
            for index in compute_round_robin_order(crop.name for crop in crops)[:MAX_SUPPORTS]
        ]
        rows = []
        for crop in track_progress(crops, "supports"):
            pixels = model.enhance_image(load_labeled_image(crop.to_labeled_image(0))[0])
            rows.append(self._embed_boxes(model.extract_features(pixels), crop.boxes[:1]))
        return ErrorAnalysisData(
            self._get_embeddings(matches.ground_truth),
            self._get_embeddings(errors.false_positives),
            self._find_proposed(matches.ground_truth),
            crops,
            np.concatenate(rows) if rows else None,
        )

    def _get_embeddings(self, boxes: BoxTable) -> NDArray[np.float32]:
        rows = [self._records[0].embeddings[:0]]
        for image_index in np.unique(boxes.image_indices).tolist():
            record = self._records[image_index]
            ious = compute_pairwise_iou(
                boxes.boxes[boxes.get_image_slice(image_index)], record.boxes
            )
            rows.append(record.embeddings[ious.argmax(1)])
        return np.concatenate(rows)

    def _find_proposed(self, gt_table: BoxTable) -> NDArray[np.bool_]:
        """Return the mask of boxes that would be detected with a class probability of 1."""
        best_quality = np.zeros(len(gt_table), np.float32)
        for image_index in np.unique(gt_table.image_indices).tolist():
            record, rows = self._records[image_index], gt_table.get_image_slice(image_index)
            is_match = compute_pairwise_iou(gt_table.boxes[rows], record.proposal_boxes) > MATCH_IOU
            best_quality[rows] = (is_match * record.quality).max(1)
        labels = torch.from_numpy(gt_table.labels.clip(max=len(self._model.classes) - 1))
        thresholds = torch.tensor([self._thresholds[name] for name in self._model.classes])[labels]
        scores = calibrate_scores(self._model, torch.from_numpy(best_quality), labels)
        return (scores >= thresholds).numpy() & (best_quality > 0)
