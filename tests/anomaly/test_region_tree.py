"""Training a Deep Tree on regions, and predicting with it."""

import numpy as np

from detfs import Detector
from detfs.anomaly.region_tree import train_region_tree
from detfs.data.in_memory import create_unlabeled_dataset, dataset_from_memory

BOX = (84, 28, 112, 56)


def test_region_tree_groups_unknowns_and_judges_regions(good_detector, generate_part):
    colors = [(220, 30, 30), (20, 20, 220)] * 3
    images = [generate_part(seed, BOX, color) for seed, color in enumerate(colors, start=40)]
    defects = dataset_from_memory(images[:4], [[BOX]] * 4, [["stain"]] * 4)
    good = create_unlabeled_dataset([generate_part(seed) for seed in range(4)])
    model = Detector.load("model", overrides=["learn.effort=0.4"]).model

    tree = train_region_tree(model, defects, good)

    defect, background = (
        tree.predict_regions(pixels, np.float32([BOX])) for pixels in (images[4], generate_part(9))
    )
    assert defect.class_logits > 0 > background.class_logits
    assert defect.masks[0, 16, 16] > 0.5 > max(defect.masks[0, 0, 0], background.masks.max())
    results = good_detector.predict([images[4], images[4], images[5], generate_part(20)])
    assert [group.tolist() for group in tree.group_unknowns(results)] == [[1], [1], [2], []]
