"""The control for RepMet: torchvision's `FasterRCNN`, with its own RoI head and softmax classifier.

It has the `paper` preset's backbone, pyramid, anchors, views, region counts and step counts. It has
no ignored regions, so novel and difficult objects are background in base training, as in TFA.
"""

import copy
import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FasterRCNN, FastRCNNPredictor

from detfs.bundle.input_scale import read_image_size
from detfs.bundle.model import build_model
from detfs.data.resizing import scale_boxes
from detfs.fewshot.repmet_baseline import EPOCHS, MIN_EPOCH_STEPS
from detfs.modeling.anchor_rpn import ASPECT_RATIOS, SMALLEST_ANCHOR_SIDE
from detfs.modeling.backbones.resnet import load_imagenet_weights
from detfs.settings import Settings
from detfs.structures import Dataset, Detections
from detfs.training.batch_sampler import BatchSampler
from detfs.training.checkpoints import Checkpoint
from detfs.training.data_loader import PYRAMID_VIEWS, TrainingView, build_training_views
from detfs.training.distributed import SINGLE_PROCESS
from detfs.training.loop import optimize_parameters
from detfs.training.run_hash import compute_run_hash
from detfs.training.step_schedule import build_detection_schedule

FINETUNE_LEARNING_RATE = 0.001  # TFA's


class PyramidBackbone(nn.Module):
    def __init__(self, network: Any, channels: int) -> None:
        super().__init__()
        self.resnet, self.pyramid, self.out_channels = network.resnet, network.pyramid, channels

    def forward(self, images: Tensor) -> Any:
        stages = enumerate(self.resnet(images))
        return self.pyramid(OrderedDict((str(level), stage) for level, stage in stages))


class ControlDetector:
    def __init__(self, settings: Settings, classes: list[str]) -> None:
        model, backbone = build_model(settings, device=None), settings.backbone
        self.settings, self.runtime, self.classes = settings, model.runtime, classes
        pyramid = PyramidBackbone(model.network, settings.network.map_channels)
        load_imagenet_weights(pyramid.resnet, backbone.name, backbone.blocks, backbone.folder)
        sides = [(SMALLEST_ANCHOR_SIDE * 2**level,) for level in range(len(backbone.blocks) + 1)]
        torch.manual_seed(settings.seed)
        self.network = FasterRCNN(
            pyramid,
            len(classes) + 1,
            rpn_anchor_generator=AnchorGenerator(sides, ASPECT_RATIOS),
            rpn_pre_nms_top_n_train=settings.network.training_proposals,
            rpn_post_nms_top_n_train=settings.network.training_proposals,
            rpn_pre_nms_top_n_test=settings.predict.proposals,
            rpn_post_nms_top_n_test=settings.predict.proposals,
            box_batch_size_per_image=settings.network.hard_examples,
            box_score_thresh=0.001,
        ).to(self.runtime.device)

    def train_base(self, dataset: Dataset, checkpoint_directory: Path) -> None:
        """Train, resume, or only restore the weights of a finished run."""
        settings, views = self.settings.train, self._build_views(dataset)
        sampler = BatchSampler(views, settings.batch_size, self.settings.seed, SINGLE_PROCESS)
        run_hash = compute_run_hash(self.settings, "control", self.classes, views)
        checkpoint = Checkpoint(
            checkpoint_directory, run_hash, interval_seconds=30, distributed=SINGLE_PROCESS
        )
        epochs = sampler.iter_epochs(settings.epochs, checkpoint.step)
        self._optimize(
            self.network,
            (shard.views for shards in epochs for shard in shards),
            settings.epochs * sampler.steps_per_epoch,
            settings.learning_rate,
            settings.decay_points,
            checkpoint,
        )

    def learn_novel(self, supports: Dataset, seed: int) -> ControlDetector:
        """A copy with a new classifier, whose RoI head is fine-tuned on `supports`."""
        novel, views = copy.deepcopy(self), self._build_views(supports)
        novel.classes, heads = supports.classes, novel.network.roi_heads
        torch.manual_seed(seed)
        base_regressor, class_count = heads.box_predictor.bbox_pred, len(supports.classes) + 1
        heads.box_predictor = FastRCNNPredictor(base_regressor.in_features, class_count)
        for name, parameter in heads.box_predictor.bbox_pred.named_parameters():
            base_mean = getattr(base_regressor, name).data.unflatten(0, (-1, 4))[1:].mean(0)
            parameter.data = torch.cat([base_mean] * class_count)
        novel.network.to(self.runtime.device).requires_grad_(False)
        rng = np.random.default_rng(seed)
        batches = ([views[index]] for _ in count() for index in rng.permutation(len(views)))
        steps = math.ceil(self.settings.learn.effort * EPOCHS * max(MIN_EPOCH_STEPS, len(views)))
        novel._optimize(heads.requires_grad_(), batches, steps, FINETUNE_LEARNING_RATE)
        return novel

    @torch.no_grad()
    def predict(self, dataset: Dataset) -> Iterator[Detections]:
        self.network.eval()
        for view in self._build_views(dataset, PYRAMID_VIEWS[:1]):
            with self.runtime.autocast():
                (output,) = self.network(self._load_images([view]))
            boxes, scores = (output[key].float().cpu().numpy() for key in ("boxes", "scores"))
            boxes = scale_boxes(boxes, view.size, read_image_size(view.scaled))
            yield Detections(
                boxes, scores, [self.classes[i - 1] for i in output["labels"].tolist()]
            )

    def _build_views(
        self, dataset: Dataset, view_types: Sequence[tuple[float, bool]] = PYRAMID_VIEWS
    ) -> list[TrainingView]:
        tokens = self.settings.train.tokens
        return [
            view
            for image in dataset.images
            for view in build_training_views(image, tokens, view_types)
        ]

    def _load_images(self, views: Sequence[TrainingView]) -> list[Tensor]:
        """Load `views` of one size, and set torchvision's transform to keep that size."""
        transform, size = self.network.transform, views[0].size
        transform.min_size, transform.max_size = (min(size),), max(size)
        pixels = torch.from_numpy(np.stack([view.load_pixels() for view in views]))
        return list(pixels.to(self.runtime.device).permute(0, 3, 1, 2) / 255)

    def _compute_losses(self, views: Sequence[TrainingView]) -> dict[str, Tensor]:
        device, targets = self.runtime.device, []
        for view in views:
            objects = view.scaled.select_boxes(~view.scaled.ignored)
            boxes, labels = (
                torch.from_numpy(x).to(device) for x in (objects.boxes, objects.labels)
            )
            targets.append({"boxes": boxes, "labels": labels + 1})
        losses = self.network(self._load_images(views), targets)
        return {name: loss.float() for name, loss in losses.items()}

    def _optimize(
        self,
        module: nn.Module,
        batches: Iterable[Sequence[TrainingView]],
        steps: int,
        learning_rate: float,
        decay_points: Sequence[float] = (),
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.network.train().backbone.eval()
        optimize_parameters(
            [([p for p in module.parameters() if p.requires_grad], learning_rate)],
            batches,
            self._compute_losses,
            steps=steps,
            runtime=self.runtime,
            name="control",
            log_dir=None,
            checkpoint=checkpoint,
            schedule=build_detection_schedule(steps, decay_points),
        )
