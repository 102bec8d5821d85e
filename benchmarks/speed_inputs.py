"""The models, labels and videos that `speed.py` times detfs on."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import cv2
from protocols import Protocol

from detfs import Detector
from detfs.data.formats.coco import write_coco
from detfs.data.images import load_image
from detfs.data.resizing import resize_image
from detfs.structures import Dataset


@dataclass
class Inputs:
    """Benchmark inputs from VOC split 1. Generated files go to `directory`."""

    protocol: Protocol
    base_model_path: Path
    directory: Path

    @cached_property
    def voc(self) -> Dataset:
        return self.protocol.read_split("val")

    @cached_property
    def novel_model_path(self) -> Path:
        self.learn_novel_classes().save(path := self.directory / "novel.safetensors")
        return path

    def get_image_paths(self, count: int) -> list[Path]:
        return [Path(str(image.source)) for image in self.voc.images[:count]]

    def copy_images(self, count: int) -> Path:
        (directory := self.directory / f"images{count}").mkdir(exist_ok=True)
        for path in self.get_image_paths(count):
            path.copy_into(directory)
        return directory

    def write_labels(self, count: int) -> Path:
        path = self.directory / f"{count}.json"
        write_coco(replace(self.voc, images=self.voc.images[:count]), path)
        return path

    def write_video(self, frame_count: int) -> Path:
        path = self.directory / f"{frame_count}.mp4"
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 25, (1280, 720))
        for image_path in self.get_image_paths(frame_count):
            writer.write(resize_image(load_image(image_path), (1280, 720)))
        writer.release()
        return path

    def learn_novel_classes(self, *, fast: bool = False) -> Detector:
        detector = Detector.pretrained("fast") if fast else Detector.load(self.base_model_path)
        detector.learn(self.protocol.read_supports(seed=0), finetune=False, only_new=True)
        return detector
