"""A kind of defect that the model never learned, on the demo's plates and the real backbone."""

from dataclasses import replace

import numpy as np

from detfs import Detector, verdict
from detfs.data.images import save_image
from detfs.data.sampling import exclude_classes


def erase_defects(image):
    pixels = image.source.copy()
    for left, top, right, bottom in image.boxes.astype(int):
        columns = slice(max(0, left - 4), right + 4)
        rows = slice(max(0, top - 4), bottom + 4)
        pixels[rows, columns] = np.median(image.source[rows], axis=1, keepdims=True)
    return pixels


def test_predict_names_known_defects_and_reports_rust_as_unknown(
    real_backbone, make_dataset, tmp_path
):
    for index, image in enumerate(make_dataset(5, seed=2).images):
        save_image(erase_defects(image), tmp_path / f"{index}.png")
    supports = make_dataset(3)
    images = [
        replace(image, source=erase_defects(image.select_boxes(image.labels == 1)))
        for image in supports.images
    ]
    detector = Detector.pretrained(overrides=["learn.tokens=300"])
    detector.learn(
        exclude_classes(replace(supports, images=images), ["rust"]), good=tmp_path, finetune=False
    )

    for image in make_dataset(3, seed=1).images:
        detections = detector.predict(image.source)

        centers = (detections.boxes[:, :2] + detections.boxes[:, 2:]) / 2
        labels = [
            set(detections[((centers > box[:2]) & (centers < box[2:])).all(1)].labels)
            for box in image.boxes
        ]
        assert labels == [{"scratch"}, {"dent"}, {"unknown"}]
        assert verdict(detections, ["unknown"]).status == "fail"
