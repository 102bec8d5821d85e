"""A complete detector: backbone, networks, class names and input scale."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detfs.bundle.components import build_custom_backbone, build_custom_head, build_custom_loss
from detfs.bundle.gpu_memory import run_in_fitting_batches, translate_memory_errors
from detfs.bundle.input_scale import InputScale
from detfs.bundle.provenance import Provenance
from detfs.bundle.pyramid_builder import build_pyramid_network, build_student_network
from detfs.bundle.replay_buffer import ReplayBuffer
from detfs.bundle.runtime import Runtime, choose_runtime, use_seed
from detfs.config import PresetSettings
from detfs.data.cache import FeatureCache, compute_cache_key
from detfs.errors import ConfigError
from detfs.metrics.calibration import ClassCalibration
from detfs.modeling.backbones.feature_extractor import load_timm_backbone
from detfs.modeling.backbones.frozen_vit import (
    Features,
    FrozenBackbone,
    is_optimized_backbone,
    load_backbone,
)
from detfs.modeling.backbones.resnet import IdentityBackbone
from detfs.modeling.enhancer import ImageEnhancer
from detfs.modeling.faster_rcnn import ClassAgnosticRCNN, FasterRCNN
from detfs.modeling.image_statistics import ImageStatistics
from detfs.modeling.memory_bank import MemoryBank
from detfs.modeling.neck import Neck
from detfs.modeling.ood_scorer import OutOfDistributionScorer
from detfs.modeling.pyramid_rcnn import EMBEDDING_DIM
from detfs.modeling.repmet import Embedding, RepMet
from detfs.modeling.roi_heads.box_head import BoxHead
from detfs.modeling.roi_heads.cosine_classifier import CosineClassifier
from detfs.modeling.roi_heads.similarity_head import SimilarityHead
from detfs.modeling.rpn import AnchorFreeRPN
from detfs.modeling.token_rcnn import TokenRCNN
from detfs.settings import MIN_TOKEN_COUNT, TARGET_KEY, NetworkSettings, Settings
from detfs.verdict_rules import VerdictRules


@dataclass(frozen=True)
class Model:
    settings: Settings
    runtime: Runtime
    backbone: FrozenBackbone | IdentityBackbone
    networks: list[FasterRCNN]  # incremental learning adds one if new classes need new heads
    classes: list[str]  # in the order of `networks`
    scale: InputScale
    enhancer: ImageEnhancer | None = None  # set by adaptation
    ood_scorer: OutOfDistributionScorer | None = None  # set by learning, on a frozen backbone
    calibrations: Mapping[str, ClassCalibration] = field(default_factory=dict)  # by class name
    replay_buffer: ReplayBuffer = field(default_factory=ReplayBuffer)
    cache: FeatureCache | None = None  # for images that are processed repeatedly
    image_statistics: ImageStatistics | None = None  # of the training images; from format 5 on
    memory_bank: MemoryBank | None = None  # of good parts, for the anomaly check
    category_ids: Mapping[str, int] = field(default_factory=dict)  # from the user's label files
    preset_settings: PresetSettings = field(default_factory=dict)  # see `get_preset_settings`
    provenance: Provenance = field(default_factory=Provenance)
    rules: VerdictRules = field(default_factory=VerdictRules)
    # For each class of the latest `learn`, the raw score of each support, or 0. Not saved.
    support_scores: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)

    def get_calibration(self, name: str) -> ClassCalibration:
        return self.calibrations.get(name, ClassCalibration())

    def get_threshold(self, name: str) -> float:
        override = self.settings.predict.threshold
        return self.get_calibration(name).threshold if override is None else override

    @property
    def detects_anomalies(self) -> bool:
        return self.memory_bank is not None and self.settings.predict.anomalies

    @cached_property
    def thresholds(self) -> Tensor:
        """(C,) each class's score threshold."""
        return torch.tensor([self.get_threshold(name) for name in self.classes])

    @cached_property
    def calibration_parameters(self) -> Tensor:
        """(C, 2) each class's slope and bias."""
        calibrations = map(self.get_calibration, self.classes)
        return torch.tensor([(calibration.slope, calibration.bias) for calibration in calibrations])

    @cached_property
    def custom_loss(self) -> Callable[..., Any] | None:
        return build_custom_loss(self.settings)

    @property
    def network(self) -> FasterRCNN:
        """The newest network, which is the one that is trained."""
        return self.networks[-1]

    @property
    def token_network(self) -> TokenRCNN:
        """`network`, for base training and learning on a frozen backbone."""
        return self._require_network(TokenRCNN)

    @property
    def class_agnostic_network(self) -> ClassAgnosticRCNN:
        """`network`, for the published fine-tuning procedures, which train its box head."""
        return self._require_network(ClassAgnosticRCNN)

    def _require_network[Network](self, network_type: Callable[..., Network]) -> Network:
        if not isinstance(self.network, cast(type, network_type)):
            raise ConfigError(
                f"This operation needs a {network_type.__name__}, but the model has a "
                f"{type(self.network).__name__}. Check backbone.trainable and "
                "network.classifier, or start from the shipped heads or a base model."
            )
        return cast(Network, self.network)

    @property
    def has_frozen_backbone(self) -> bool:
        return self.network.has_frozen_backbone

    @property
    def frozen_embedding(self) -> Embedding:
        """The embedding of the frozen backbone's tokens that base training fitted."""
        embedding = (self.ood_scorer or self.networks[0]).embedding
        if not isinstance(embedding, Embedding):
            raise ConfigError(
                "This operation needs a frozen backbone, but backbone.trainable is true."
            )
        return embedding

    @torch.no_grad()
    def enhance_image(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Apply the enhancer, if there is one, to a tile that has its input size."""
        if self.enhancer is None:
            return pixels
        # OpenCV converts between HWC and CHW several times faster than torch.
        planes = torch.from_numpy(np.stack(cv2.split(pixels))).to(self.runtime.device)
        planes = self.enhancer.enhance_pixels(planes[None])[0]
        return np.asarray(cv2.merge(list(planes.cpu().numpy())), np.uint8)

    def extract_features(self, *images: NDArray[np.uint8]) -> Features:
        """Run the backbone on `images`, which all have the same input size."""
        pixels = np.stack(images)
        if self.cache is None:
            return self._run_backbone(pixels)
        key = compute_cache_key(pixels, self.backbone.fingerprint)
        if (tensors := self.cache.get(key)) is None:
            self.cache.put(key, tensors := vars(self._run_backbone(pixels)))
        return Features(**tensors)

    @translate_memory_errors()
    def _run_backbone(self, pixels: NDArray[np.uint8]) -> Features:
        batches = run_in_fitting_batches(
            lambda rows: [self.backbone(torch.from_numpy(pixels[rows.start : rows.stop]))],
            range(len(pixels)),
        )
        return batches[0] if len(batches) == 1 else Features.concatenate(batches)

    @torch.no_grad()
    def embed_boxes(self, features: Features, boxes: Tensor) -> Tensor:
        """(B, R, D) embeddings of (B, R, 4) `boxes`, in one space for all the networks."""
        features, boxes = features.to(self.runtime.device), boxes.to(self.runtime.device)
        if self.has_frozen_backbone:
            pooled = self.frozen_embedding.pool_tokens(features, boxes)
            return self.frozen_embedding.embed_frozen(pooled)
        with self.runtime.autocast():
            return self.networks[0].embed_boxes(features, boxes)

    def iter_networks_with_class_offsets(self) -> Iterator[tuple[int, FasterRCNN]]:
        """Yield the index of each network's first class, and the network."""
        class_offset = 0
        for network in self.networks:
            yield class_offset, network
            class_offset += network.class_count

    def get_shot_counts(self) -> list[int]:
        """The number of boxes that each class was learned from."""
        return torch.cat([network.shot_counts for network in self.networks]).tolist()

    def get_box_counts(self) -> dict[str, int]:
        """The number of the user's boxes by class. `get_shot_counts` counts a box in each tile."""
        shot_counts = zip(self.classes, self.get_shot_counts(), strict=True)
        return {name: self.provenance.get_box_count(name, count) for name, count in shot_counts}

    def get_class_network(self, name: str) -> FasterRCNN:
        return self.networks[self.get_network_indices()[self.classes.index(name)]]

    def get_network_indices(self) -> Tensor:
        """(C,) the index in `networks` of each class."""
        class_counts = torch.tensor([network.class_count for network in self.networks])
        return torch.repeat_interleave(class_counts).to(self.runtime.device)

    def drop_classes(self) -> Model:
        """A model with a copy of the newest network, and no classes."""
        network = copy.deepcopy(self.network)
        network.reset_classes(class_count=0, background_count=0)
        ood_scorer = self.ood_scorer and self.ood_scorer.create_empty(self.ood_scorer.embedding)
        return replace(
            self,
            networks=[network],
            classes=[],
            ood_scorer=ood_scorer,
            calibrations={},
            replay_buffer=self.replay_buffer.drop_crops(),
            image_statistics=None,
            memory_bank=None,
            category_ids={},
            provenance=self.provenance.rename_classes({}),
        )


def build_network(settings: NetworkSettings, *, blocks: int, width: int) -> TokenRCNN:
    channels = settings.map_channels
    return TokenRCNN(
        neck=Neck(in_channels=blocks * width, width=settings.neck_width, out_channels=channels),
        rpn=AnchorFreeRPN(channels=channels),
        box_head=BoxHead(channels=channels, width=settings.head_width),
        similarity_head=SimilarityHead(width=settings.head_width),
        embedding=Embedding(width=width, hidden=settings.head_width),
        classifier=_build_classifier(settings, width),
    )


def _build_classifier(settings: NetworkSettings, dim: int) -> RepMet:
    classifier_class = CosineClassifier if settings.classifier == "cosine" else RepMet
    return classifier_class(
        dim=dim, modes=settings.modes, sigma=settings.sigma, margin=settings.margin
    )


def load_frozen_backbone(
    settings: Settings, *, dtype: torch.dtype, checksum: str | None
) -> FrozenBackbone:
    if (custom := build_custom_backbone(settings, dtype=dtype, checksum=checksum)) is not None:
        return custom
    backbone = settings.backbone
    load = load_backbone if is_optimized_backbone(backbone.name) else load_timm_backbone
    return load(
        name=backbone.name,
        directory=backbone.folder,
        checksum=checksum,
        blocks=backbone.blocks,
        dtype=dtype,
    )


@translate_memory_errors()
def build_model(settings: Settings, *, device: str | None, checksum: str | None = None) -> Model:
    """A model with no classes, whose network is randomly initialized from `settings.seed`."""
    runtime = choose_runtime(device, settings.precision)
    build_custom_loss(settings)  # An invalid one is reported before any training.
    if settings.backbone.trainable and settings.components.backbone[TARGET_KEY]:
        raise ConfigError("components.backbone is frozen. Set backbone.trainable=false.")
    if settings.network.student and (
        not settings.backbone.trainable or settings.components.head[TARGET_KEY]
    ):
        raise ConfigError("network.student is set only by `detfs distill`. Omit it.")
    backbone: FrozenBackbone | IdentityBackbone
    network: FasterRCNN
    with use_seed(settings.seed):
        if settings.network.student:
            backbone, network = IdentityBackbone(), build_student_network(settings)
        elif settings.backbone.trainable:
            backbone = IdentityBackbone()
            classifier = _build_classifier(settings.network, EMBEDDING_DIM)
            network = build_pyramid_network(settings, classifier)
        else:
            backbone = load_frozen_backbone(settings, dtype=runtime.dtype, checksum=checksum)
            if len(set(settings.backbone.blocks)) != backbone.block_count:
                resolved = replace(settings.backbone, blocks=backbone.blocks)
                settings = replace(settings, backbone=resolved)
            network = build_network(
                settings.network, blocks=backbone.block_count, width=backbone.width
            )
        if (head := build_custom_head(settings)) is not None:
            network.get_submodule("box_head").register_module("hidden", head)
    network.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    scale = InputScale(max(MIN_TOKEN_COUNT, round(settings.train.tokens * settings.learn.detail)))
    return Model(settings, runtime, backbone.to(runtime.device), [network], [], scale)
