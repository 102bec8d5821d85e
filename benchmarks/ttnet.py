"""TTNet against two baselines and one box, on the novel classes of each VOC split.

The base classes are learned from the same training images in every split, which have `--shots`
boxes of each class. The proposals come from the shipped heads, which saw all 20 classes. A case
SPLIT:CLASS,CLASS holds out those base classes instead of the novel ones, for choosing settings.
The control is minus the mean known head, which reads no correlation.
"""

from dataclasses import replace

import numpy as np
import torch.nn.functional as F
from names import sample_images
from protocols import Protocol, build_parser, evaluate_detector, iter_runs, select_classes
from tables import Table

from detfs import Detector
from detfs.data.sampling import exclude_classes, sample_shots
from detfs.prompts.siglip import load_siglip
from detfs.structures import Dataset
from detfs.task_transfer import transfer
from detfs.task_transfer.correlations import compute_name_correlations
from detfs.task_transfer.meta_network import TransferConfig
from detfs.task_transfer.tasks import build_tasks

CASES = ["voc07_split1", "voc07_split2", "voc07_split3"]


def select_validation_images(protocol: Protocol, count: int | None) -> Dataset:
    """Sample images that show a novel class of any split, so that the splits share them."""
    if protocol.class_names:
        return sample_images(
            select_classes(protocol.read_split("val"), protocol.class_names), count
        )
    dataset = protocol.read_labels("val")
    all_splits = [replace(protocol, name=case).read_labels("val") for case in CASES]
    sources = {str(im.source) for split in all_splits for im in split.images if len(im.boxes)}
    images = [image for image in dataset.images if str(image.source) in sources]
    return sample_images(replace(dataset, images=images), count)


def main() -> None:
    parser = build_parser(__doc__, cases=CASES)
    parser.add_argument("--shots", type=int, default=10, help="of each base class")
    parser.add_argument("--images", type=int, help="sample this many validation images")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    arguments, table = parser.parse_args(), Table("Novel AP50")
    for protocol, seed in iter_runs(arguments, arguments.cases):
        ground_truth = select_validation_images(protocol, arguments.images)
        names, rng = ground_truth.classes, np.random.default_rng(seed)
        shots = sample_shots(protocol.read_split("train"), arguments.shots, rng)
        base = exclude_classes(shots, list({*names, *protocol.read_labels("val").classes}))
        base = replace(base, images=[image for image in base.images if not image.ignored.all()])
        overrides = [f"seed={seed}", "learn.class_maps=false", *arguments.overrides]
        detector = Detector.pretrained(overrides=overrides)
        one_box = (
            sample_shots(select_classes(shots, names), 1, rng)
            if protocol.class_names
            else protocol.read_supports(seed, 1)
        )
        detector.learn(one_box, finetune=False)
        model, detectors = replace(detector.model.drop_classes(), ood_scorer=None), {}
        tasks = build_tasks(model, base)
        encoder = load_siglip(model.runtime.device)
        correlations = compute_name_correlations(encoder, base.classes, names)
        for method in transfer.METHODS:
            heads = transfer.predict_heads(model, tasks, correlations, method, TransferConfig())
            detectors[method] = Detector(transfer.add_classes(model, names, heads, tasks))
        control = -F.normalize(tasks.heads.mean(0), dim=0).expand_as(heads.novel)
        control_model = transfer.add_classes(model, names, heads._replace(novel=control), tasks)
        detectors |= {"control": Detector(control_model), "one box": detector}
        for method, detector in detectors.items():
            table.add(str(protocol), {method: evaluate_detector(detector, ground_truth).ap50})
    print(table)


if __name__ == "__main__":
    main()
