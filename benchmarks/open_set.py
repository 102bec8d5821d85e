"""Open-set detection: separating objects of held-out classes from those of known classes.

For SET:CLASS,CLASS the other classes are learned from 10 shots. A VOC split uses its base model,
and so is the same for every seed. With --good, the model also learns good parts, which are made
from the background of the set's training images.
"""

import argparse
from collections import Counter

import numpy as np
import torch
from defect_samples import sample_images_by_class, write_good_parts
from protocols import Protocol, build_parser, print_case_table, select_classes
from sklearn.metrics import roc_auc_score

from detfs import group_unknowns
from detfs.bundle.model import Model
from detfs.data.images import load_labeled_image
from detfs.data.resizing import get_image_size
from detfs.inference.open_set import compute_known_class_margins
from detfs.inference.postprocessing import add_ood_margins
from detfs.metrics.iou import compute_pairwise_iou
from detfs.metrics.matching import MATCH_IOU
from detfs.modeling.faster_rcnn import Candidates
from detfs.structures import UNKNOWN, LabeledImage

CASES = ("voc07_split1", "aquarium:starfish,stingray", "neudet:rolled-in_scale,scratches")
MIN_IOU = 0.1  # for an unknown box that indicates an object, but does not localize it


@torch.no_grad()
def compute_gt_margins(model: Model, image: LabeledImage) -> list[float]:
    """Compute the known-class margin of each ground-truth box."""
    pixels, image = load_labeled_image(image)
    (tile,) = model.scale.compute_tiles(get_image_size(pixels))
    features, network = model.extract_features(tile.crop_tile(pixels)), model.networks[0]
    boxes = torch.from_numpy(tile.to_input_coordinates(image.boxes))[None]
    with model.runtime.autocast():
        embeddings = network.embed_boxes(features, boxes)
    proposals = Candidates(boxes, torch.ones(boxes.shape[:2]), embeddings)
    proposals = add_ood_margins(model, features, proposals)
    return compute_known_class_margins(model, proposals)[0].tolist()


def measure_case(protocol: Protocol, seed: int, arguments: argparse.Namespace) -> dict[str, float]:
    if protocol.class_names:
        supports, ground_truth = protocol.read_supports(seed), protocol.read_labels("val")
        known_classes = [name for name in supports.classes if name not in protocol.class_names]
        options: dict[str, object] = {"finetune": not arguments.no_finetune}
        if arguments.good:
            directory = protocol.work_directory / f"{protocol.name}_good"
            options["good"] = write_good_parts(
                protocol.read_split("train"), directory, arguments.good
            )
        detector = protocol.learn_detector(select_classes(supports, known_classes), seed, **options)
    else:
        detector, ground_truth = protocol.load_initial_detector(), protocol.read_split("val")
    ground_truth = sample_images_by_class(ground_truth, arguments.images)
    images = [i.select_boxes(~i.ignored) for i in ground_truth.images if not i.ignored.all()]
    results = list(detector.stream([image.source for image in images], unknown=True))

    # One entry per ground-truth box:
    gt_names, margins, predicted_names, group_ids, is_flagged = [], [], [], [], []
    for image, detections, groups in zip(images, results, group_unknowns(results), strict=True):
        gt_names += [ground_truth.classes[label] for label in image.labels]
        margins += compute_gt_margins(detector.model, image)
        unknown_boxes = detections.boxes[np.isin(detections.labels, [UNKNOWN])]
        is_flagged += (compute_pairwise_iou(image.boxes, unknown_boxes) > MIN_IOU).any(1).tolist()
        for is_match in compute_pairwise_iou(image.boxes, detections.boxes) > MATCH_IOU:
            predicted_names.append(detections.labels[is_match.argmax()] if is_match.any() else "")
            group_ids.append(groups[is_match.argmax()] if is_match.any() else 0)
    is_known = np.isin(gt_names, detector.classes)
    is_predicted_unknown = np.isin(predicted_names, [UNKNOWN])
    is_predicted_known = np.isin(predicted_names, detector.classes)

    pair_counts = Counter(
        (group_ids[index], gt_names[index]) for index in np.flatnonzero(is_predicted_unknown)
    )
    max_by_group, max_by_novel_class = Counter[int](), Counter[str]()
    for (group_id, name), count in pair_counts.items():
        max_by_group[group_id] = max(max_by_group[group_id], count)
        if name not in detector.classes:
            max_by_novel_class[name] = max(max_by_novel_class[name], count)
    unknown_count = sum(detections.labels.count(UNKNOWN) for detections in results)
    novel_unknown_count = max(1, int(is_predicted_unknown[~is_known].sum()))
    fractions = {
        "AUROC": roc_auc_score(is_known, margins),
        "Held-out objects predicted unknown": is_predicted_unknown[~is_known].mean(),
        f"The same, at an IoU of {MIN_IOU}": np.mean(is_flagged, where=~is_known),
        "Predicted as a known class": is_predicted_known[~is_known].mean(),
        "Known objects predicted unknown": is_predicted_unknown[is_known].mean(),
        "Other unknowns per 100 images": (unknown_count - pair_counts.total()) / len(images),
        "Group purity": max_by_group.total() / max(1, pair_counts.total()),
        "A class's unknowns in one group": max_by_novel_class.total() / novel_unknown_count,
    }
    return {name: 100 * fraction for name, fraction in fractions.items()}


if __name__ == "__main__":
    parser = build_parser(__doc__, cases=CASES)
    parser.add_argument("--good", type=int, metavar="N", help="also learn N good images")
    parser.add_argument("--images", type=int, help="score this many of each class (default: all)")
    parser.add_argument("--no-finetune", action="store_true")
    print_case_table("Percent", measure_case, parser.parse_args())
