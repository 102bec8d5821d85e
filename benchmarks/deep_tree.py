"""Deep Tree against agglomerative clustering, holding out each kind of defect in turn.

A CASE is a set in MVTec's layout, whose defective images are split between training and scoring,
or a SET of protocols.py, which trains on its 10-shot supports. Both methods group the ground-truth
boxes of the scored images of every kind. The tree's verdict is scored on the held-out kind's boxes
against the same boxes in held-out good images.
"""

import argparse
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np
import torch
from defect_samples import sample_images_by_class, write_good_parts
from protocols import Protocol, build_parser, iter_runs, select_classes
from sklearn.metrics import adjusted_rand_score
from tables import Table

from detfs import Detector, dataset_from_memory
from detfs.anomaly.region_tree import add_context, crop_masks, train_region_tree
from detfs.bundle.input_scale import choose_scale
from detfs.bundle.model import Model
from detfs.data.images import find_images, load_image, load_labeled_image
from detfs.data.in_memory import create_unlabeled_dataset
from detfs.data.resizing import get_image_size
from detfs.evaluation.mvtec import is_mvtec_layout, iter_test_images
from detfs.inference.unknown_clustering import cluster_by_linkage
from detfs.metrics.anomaly import compute_auroc
from detfs.structures import Dataset, LabeledImage

GOOD_IMAGE_COUNT = 16
SCORED_GOOD_IMAGE_COUNT = 8


@dataclass(frozen=True)
class Split:
    training: Dataset
    scored: Dataset
    good_paths: list[Path]  # for training, followed by those for scoring
    masks: dict[str, np.ndarray]


def read_mvtec_split(root: Path, seed: int, image_count: int | None) -> Split:
    """An image's box is that of its mask's largest component."""
    rng, rows_by_kind, masks = np.random.default_rng(seed), dict[str, list](), {}
    for path, _, mask_path in iter_test_images(root):
        if mask_path is not None and (mask := load_image(mask_path).max(2) > 127).any():
            masks[str(path)] = mask
            statistics = cv2.connectedComponentsWithStats(mask.astype(np.uint8))[2][1:]
            left, top, width, height, _ = max(statistics.tolist(), key=lambda row: row[4])
            row = path, [[left, top, left + width, top + height]], [path.parent.name]
            rows_by_kind.setdefault(path.parent.name, []).append(row)
    training, scored = [], []
    for rows in rows_by_kind.values():
        shuffled = [rows[index] for index in rng.permutation(len(rows))]
        training += shuffled[: len(rows) // 2]
        scored += shuffled[len(rows) // 2 :][:image_count]
    good_paths = find_images([root / "train" / "good"])
    return Split(
        dataset_from_memory(*zip(*training, strict=True)),
        dataset_from_memory(*zip(*scored, strict=True)),
        [good_paths[index] for index in rng.permutation(len(good_paths))],
        masks,
    )


def read_protocol_split(protocol: Protocol, seed: int, image_count: int | None) -> Split:
    good_count = GOOD_IMAGE_COUNT + SCORED_GOOD_IMAGE_COUNT
    directory = protocol.work_directory / f"{protocol.name}_good"
    good_paths = write_good_parts(protocol.read_split("train"), directory, good_count)
    scored = sample_images_by_class(protocol.read_labels("val"), image_count)
    return Split(protocol.read_supports(seed), scored, good_paths, {})


def embed_boxes(model: Model, image: LabeledImage) -> torch.Tensor:
    pixels = load_labeled_image(image)[0]
    tile = model.scale.compute_tiles(get_image_size(pixels))[-1]
    boxes = torch.from_numpy(tile.to_input_coordinates(image.boxes))[None]
    return model.embed_boxes(model.extract_features(tile.crop_tile(pixels)), boxes)[0]


def compute_best_group_f1(groups: np.ndarray, is_held_out: np.ndarray) -> float:
    return max(
        200
        * (is_held_out & (groups == group)).sum()
        / (is_held_out.sum() + (groups == group).sum())
        for group in np.unique(groups)
    )


def measure_case(
    protocol: Protocol, seed: int, arguments: argparse.Namespace, table: Table
) -> None:
    root = arguments.data / protocol.name
    if is_mvtec_layout(root):
        split = read_mvtec_split(root, seed, arguments.images)
    else:
        split = read_protocol_split(protocol, seed, arguments.images)
    good = create_unlabeled_dataset(split.good_paths[:GOOD_IMAGE_COUNT])
    scored_good = [
        load_image(path) for path in split.good_paths[GOOD_IMAGE_COUNT:][:SCORED_GOOD_IMAGE_COUNT]
    ]
    model = Detector.pretrained(overrides=[f"seed={seed}"]).model
    scale_source = good if split.masks else split.training
    scale = choose_scale(
        scale_source, model.settings.learn, base_tokens=model.settings.train.tokens
    )
    model = replace(model, scale=scale)
    images = [load_labeled_image(image) for image in split.scored.images]
    kinds = np.array(split.scored.classes)[np.concatenate([image.labels for _, image in images])]
    embeddings = torch.cat([embed_boxes(model, image) for _, image in images])
    training_embeddings = {
        kind: torch.cat(
            [embed_boxes(model, i) for i in select_classes(split.training, [kind]).images]
        )
        for kind in split.training.classes
    }
    for kind in split.training.classes:
        known_kinds = [name for name in split.training.classes if name != kind]
        defects = select_classes(split.training, known_kinds)
        tree = train_region_tree(model, defects, good, masks=split.masks)
        outputs = [tree.predict_regions(pixels, image.boxes) for pixels, image in images]
        leaves = torch.cat([output.leaf_indices for output in outputs]).numpy()
        # As in `OutOfDistributionScorer.center_embeddings`, for a model of the known kinds.
        supports = torch.cat([training_embeddings[name] for name in known_kinds])
        centered = embeddings - (1 - 1 / len(known_kinds)) * supports.mean(0)
        clusters = cluster_by_linkage(torch.nn.functional.normalize(centered).numpy())

        logits, good_logits, mask_ious = [], [], []
        for (pixels, image), output, good_pixels in zip(images, outputs, cycle(scored_good)):
            if not (mask := image.labels == split.scored.classes.index(kind)).any():
                continue
            ratios = np.divide(
                get_image_size(good_pixels), get_image_size(pixels), dtype=np.float32
            )
            good_output = tree.predict_regions(good_pixels, image.boxes[mask] * np.tile(ratios, 2))
            logits += output.class_logits[torch.from_numpy(mask)].tolist()
            good_logits += good_output.class_logits.tolist()
            if image.name in split.masks:
                expected = crop_masks(split.masks[image.name], add_context(image.boxes)) >= 0.5
                predicted = output.masks >= 0.5
                mask_ious.append(
                    (expected & predicted).sum() / (expected | predicted).sum().clamp_min(1)
                )
        cells = {
            "Verdict AUROC": compute_auroc(good_logits, logits) or 0,
            "ACER": 50 * (np.less(logits, 0).mean() + np.greater_equal(good_logits, 0).mean()),
        }
        for name, groups in (("tree", leaves), ("clustering", clusters)):
            cells[f"Held-out kind's F1, {name}"] = compute_best_group_f1(groups, kinds == kind)
            cells[f"ARI, {name}"] = 100 * adjusted_rand_score(kinds, groups)
        if mask_ious:
            cells["Mask IoU"] = 100 * float(np.mean(mask_ious))
        table.add(protocol.name, cells)


def main() -> None:
    parser = build_parser(__doc__, cases=["anomaly/magnetic_tile", "neudet"])
    parser.add_argument("--images", type=int, help="score this many of each kind (default: all)")
    arguments, table = parser.parse_args(), Table("Percent, by held-out kind", decimals=0)
    for protocol, seed in iter_runs(arguments, arguments.cases):
        measure_case(protocol, seed, arguments, table)
    print(table)


if __name__ == "__main__":
    main()
