"""Building the networks that contain their backbone: the `paper` preset's, and a student."""

from collections.abc import Mapping

import torch
from torch import Tensor

from detfs.bundle.runtime import use_seed
from detfs.modeling.backbones.resnet import build_resnet
from detfs.modeling.faster_rcnn import FasterRCNN
from detfs.modeling.legacy_pyramid_rcnn import LegacyPyramidRCNN
from detfs.modeling.pyramid_rcnn import PyramidRCNN
from detfs.modeling.repmet import RepMet
from detfs.modeling.student import STUDENT_STAGES, SigmoidClassifier, StudentNetwork
from detfs.settings import Settings


def build_pyramid_network(
    settings: Settings, classifier: RepMet, network_class: type[PyramidRCNN] = PyramidRCNN
) -> PyramidRCNN:
    backbone, network = settings.backbone, settings.network
    return network_class(
        resnet=build_resnet(backbone.name, backbone.blocks, deformable=network.deformable),
        channels=network.map_channels,
        width=network.head_width,
        classifier=classifier,
        training_proposals=network.training_proposals,
        hard_examples=network.hard_examples,
    )


def build_student_network(settings: Settings) -> StudentNetwork:
    network = settings.network
    classifier = SigmoidClassifier(
        dim=network.map_channels, modes=network.modes, sigma=network.sigma, margin=network.margin
    )
    return StudentNetwork(
        extractor=build_resnet(settings.backbone.name, STUDENT_STAGES),
        channels=network.map_channels,
        classifier=classifier,
    )


def match_stored_architecture(
    network: FasterRCNN, settings: Settings, state: Mapping[str, Tensor]
) -> FasterRCNN:
    """Return `network`, or a `LegacyPyramidRCNN` on its device if `state` belongs to one."""
    if not (isinstance(network, PyramidRCNN) and "norms.0.weight" in state):
        return network
    with use_seed(settings.seed):
        legacy = build_pyramid_network(settings, network.classifier, LegacyPyramidRCNN)
    legacy.to(network.base_prototypes.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return legacy
