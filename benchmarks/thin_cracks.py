"""Learn a dark line of 500x4 pixels from five noisy 640x480 images, and detect it in six more."""

import argparse

import numpy as np
from tables import Table

from detfs import Detector, dataset_from_memory
from detfs.metrics.iou import compute_pairwise_iou
from detfs.metrics.matching import MATCH_IOU
from detfs.structures import Dataset

CRACK_LENGTH, CRACK_WIDTH = 500, 4


def generate_cracks(image_count: int, seed: int) -> Dataset:
    rng, images, boxes = np.random.default_rng(seed), [], []
    for _ in range(image_count):
        gray = rng.normal(128, 8, (480, 640))
        left, top = rng.integers(10, 130), rng.integers(20, 456)
        gray[top : top + CRACK_WIDTH, left : left + CRACK_LENGTH] -= 80
        images.append(gray.clip(0, 255).astype(np.uint8))
        boxes.append([[left, top, left + CRACK_LENGTH, top + CRACK_WIDTH]])
    return dataset_from_memory(images, boxes, [["crack"]] * image_count)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    table, queries = Table("Six cracks", decimals=2), generate_cracks(6, seed=1).images
    for name, finetune in {"`--no-finetune`": False, "Defaults": True}.items():
        detector = Detector.pretrained()
        detector.learn(generate_cracks(5, seed=0), complete=True, finetune=finetune)
        results = [detector.predict(image.source) for image in queries]
        ious = [
            compute_pairwise_iou(image.boxes, result.boxes).max(initial=0)
            for image, result in zip(queries, results, strict=True)
        ]
        cells: dict[str, str | float] = {
            "Images with a detection": str(sum(len(result) > 0 for result in results)),
            f"Found at an IoU of {MATCH_IOU}": str(sum(iou >= MATCH_IOU for iou in ious)),
            "Detections": str(sum(map(len, results))),
            "Lowest top score": min(float(result.scores.max(initial=0)) for result in results),
        }
        table.add(name, cells)
    print(table)


if __name__ == "__main__":
    main()
