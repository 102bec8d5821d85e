"""The IoU of masks that are predicted from the true boxes, and the time of each method.

A CASE is `coco`, or a directory in MVTec's layout, whose objects are its masks' components.
The class maps are solved from the boxes of the scored images themselves, which favors them.
Their time excludes the backbone, which detection has already run.
"""

import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from protocols import build_parser, cache_features
from pycocotools.coco import COCO
from tables import Table

from detfs import Detector, dataset_from_memory
from detfs.bundle.model import Model
from detfs.data.images import load_image
from detfs.data.resizing import get_image_size
from detfs.evaluation.mvtec import iter_test_images
from detfs.masks import Mask
from detfs.modeling.class_maps.features import center_tokens
from detfs.modeling.class_maps.rpn import compute_occupancy
from detfs.prompts.segmenter import load_segmenter, resample_box, round_boxes

CASES = ["coco", "anomaly/toothbrush", "anomaly/wood", "anomaly/magnetic_tile"]
MIN_COMPONENT_AREA = 16
OCCUPANCY_THRESHOLD = 0.5


class Sample(NamedTuple):
    path: Path
    masks: list[Mask]
    names: list[str]

    @property
    def boxes(self) -> NDArray[np.float32]:
        return np.array([mask.box for mask in self.masks], np.float32)


def iter_samples(root: Path, count: int | None) -> Iterator[Sample]:
    def convert(array: NDArray[np.bool_]) -> Mask:
        return Mask(array, (0, 0), (array.shape[1], array.shape[0]))

    rng = np.random.default_rng(0)
    if root.name == "coco":
        with redirect_stdout(None):
            coco = COCO(root / "annotations" / "instances_val2017.json")
        for image_id in rng.permutation(sorted(coco.imgToAnns))[:count].tolist():
            rows = [row for row in coco.imgToAnns[image_id] if not row["iscrowd"]]
            rows = [row for row in rows if coco.annToMask(row).any()]
            yield Sample(
                root / "val2017" / coco.imgs[image_id]["file_name"],
                [convert(coco.annToMask(row) > 0) for row in rows],
                [coco.cats[row["category_id"]]["name"] for row in rows],
            )
        return
    pairs = [(path, mask_path) for path, _, mask_path in iter_test_images(root) if mask_path]
    for path, mask_path in (pairs[index] for index in rng.permutation(len(pairs))[:count]):
        is_defect = (load_image(mask_path)[..., 0] > 127).astype(np.uint8)
        component_count, components = cv2.connectedComponents(is_defect)
        masks = [convert(components == label) for label in range(1, component_count)]
        masks = [mask for mask in masks if mask.area >= MIN_COMPONENT_AREA]
        yield Sample(path, masks, [path.parent.name] * len(masks))


@torch.no_grad()
def predict_masks(model: Model, sample: Sample) -> Iterator[tuple[str, list[Mask], float]]:
    """Yield each method's name, masks and CPU seconds."""
    pixels = load_image(sample.path)
    size, segmenter = get_image_size(pixels), load_segmenter(model.runtime.device)
    features = model.extract_features(model.scale.compute_tiles(size)[-1].crop_tile(pixels))
    boxes, start = round_boxes(sample.boxes, size), time.process_time()
    filled = [Mask(np.ones((b - t, r - x), bool), (x, t), size) for x, t, r, b in boxes.tolist()]
    yield "Filled box", filled, time.process_time() - start

    branch = model.token_network.class_maps
    assert branch is not None
    start, models = time.process_time(), branch.models
    occupancy = compute_occupancy(center_tokens(features.tokens, models.token_mean), models)
    maps = occupancy[0].T.unflatten(1, features.tokens.shape[1:3]).contiguous().cpu()
    masks = []
    for box, name, box_mask in zip(boxes, sample.names, filled, strict=True):
        values = resample_box(maps[model.classes.index(name)].numpy(), box, np.array(size))
        crop = values >= OCCUPANCY_THRESHOLD
        masks.append(Mask(crop, box_mask.origin, size) if crop.any() else box_mask)
    yield "Class map", masks, time.process_time() - start

    start = time.process_time()
    yield "SAM", segmenter.segment_boxes(pixels, sample.boxes), time.process_time() - start


def compute_iou(first: Mask, second: Mask) -> float:
    intersection = np.count_nonzero(first.to_array() & second.to_array())
    return intersection / (first.pixel_count + second.pixel_count - intersection)


def main() -> None:
    parser = build_parser(__doc__, cases=CASES, has_seeds=False)
    parser.add_argument("--images", type=int, help="sample this many of each set (default: all)")
    arguments, table = parser.parse_args(), Table("Set", decimals=3)
    with cache_features(arguments.work):
        for case in arguments.cases:
            samples = [s for s in iter_samples(arguments.data / case, arguments.images) if s.masks]
            columns = [[getattr(s, name) for s in samples] for name in ("path", "boxes", "names")]
            overrides = ["learn.tokens=768"]
            detector = Detector.pretrained(overrides=overrides)
            detector.learn(dataset_from_memory(*columns), finetune=False, complete=True)
            ious: dict[str, list[float]] = {}
            seconds: dict[str, list[float]] = {}
            for sample in samples:
                for method, masks, duration in predict_masks(detector.model, sample):
                    ious.setdefault(method, []).extend(
                        map(compute_iou, masks, sample.masks, strict=True)
                    )
                    seconds.setdefault(method, []).append(duration)
            table.add(case, {"Images, objects": f"{len(samples)}, {len(ious['SAM'])}"})
            table.add(case, {f"{name}, IoU": float(np.mean(x)) for name, x in ious.items()})
            table.add(case, {f"{name}, s": float(np.mean(x)) for name, x in seconds.items()})
    print(table)


if __name__ == "__main__":
    main()
