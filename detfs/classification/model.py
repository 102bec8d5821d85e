"""A complete classifier: an encoder, a method, and the supports."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.bundle.model import Model
from detfs.bundle.runtime import Runtime, choose_runtime, use_seed
from detfs.classification.encoders import Conv4, FrozenEncoder, WideConv4
from detfs.classification.laso import LaSO, MultiLabelProbe
from detfs.classification.methods.base import Method, Supports
from detfs.classification.methods.graph_prototypes import GraphPrototypes
from detfs.classification.methods.registry import GRAPH_PROTOTYPE_NAMES, get_method_class
from detfs.config import PresetSettings
from detfs.errors import ConfigError, ModelError
from detfs.modeling.backbones.frozen_vit import PATCH, FrozenBackbone
from detfs.modeling.backbones.low_rank import remove_adapter
from detfs.settings import Settings


@dataclass(frozen=True)
class ClassifierModel:
    settings: Settings
    runtime: Runtime
    encoder: FrozenEncoder | Conv4
    base_prototypes: Tensor  # (N, D) from base training; empty for conv4
    method_name: str
    method: Method
    is_method_trained: bool = False
    training_classes: list[str] = field(default_factory=list)  # of the encoder and the method
    classes: list[str] = field(default_factory=list)
    support_features: Tensor | None = None  # (S, D)
    support_labels: Tensor | None = None  # (S,)
    preset_settings: PresetSettings = field(default_factory=dict)  # see `get_preset_settings`
    laso: LaSO | None = None  # trained
    probe: MultiLabelProbe | None = None  # the multi-label classifier, with classes of its own

    @property
    def crop_side(self) -> int:
        return self.settings.classify.side

    @property
    def frozen_encoder(self) -> FrozenEncoder:
        if not isinstance(self.encoder, FrozenEncoder):
            raise ConfigError("This operation needs classify.encoder=frozen, not conv4.")
        return self.encoder

    @cached_property
    def support_state(self) -> Any:
        """The result of `method.fit_supports` for the stored supports."""
        features, labels = self.support_features, self.support_labels
        assert features is not None and labels is not None
        one_hot_labels = F.one_hot(labels, len(self.classes)).to(features)
        with torch.no_grad():
            return self.method.fit_supports(Supports(features[None], one_hot_labels[None]))

    def drop_supports(self) -> ClassifierModel:
        return replace(self, classes=[], support_features=None, support_labels=None)

    def replace_method(self, name: str) -> ClassifierModel:
        """A copy with another method. Compatible weights are reused, as between EGNN's forms."""
        if isinstance(self.method, GraphPrototypes) and self.is_method_trained:
            name = GRAPH_PROTOTYPE_NAMES.get(name, name)  # EGNN's names select its two forms.
        method = _build_method(name, self.encoder.dim, self.settings.seed).to(self.runtime.device)
        is_related = isinstance(method, type(self.method)) or isinstance(self.method, type(method))
        is_compatible = is_related and method.state_dict().keys() == self.method.state_dict().keys()
        if is_compatible:
            method.load_state_dict(self.method.state_dict())
        is_trained = is_compatible and self.is_method_trained
        return replace(self, method_name=name, method=method, is_method_trained=is_trained)

    def check_trained(self) -> None:
        if isinstance(self.encoder, Conv4) and not self.training_classes:
            component = "The encoder conv4"
        elif self.method.needs_training and not self.is_method_trained:
            component = f"The method {self.method_name!r}"
        else:
            return
        raise ModelError(
            f"{component} needs training. Train it with tools/train_classifier.py or "
            "`Classifier.train` and pass that model, or use the default method."
        )


def _build_method(name: str, dim: int, seed: int) -> Method:
    with use_seed(seed):
        return get_method_class(name)(dim=dim).eval()


def build_classifier(
    settings: Settings,
    runtime: Runtime,
    encoder: FrozenEncoder | Conv4,
    base_prototypes: Tensor,
    method_name: str,
) -> ClassifierModel:
    if isinstance(encoder, FrozenEncoder) and settings.classify.side % PATCH:
        raise ConfigError(f"classify.side must be a multiple of {PATCH} for the frozen backbone.")
    return ClassifierModel(
        settings=settings,
        runtime=runtime,
        encoder=encoder.to(runtime.device).eval(),
        base_prototypes=base_prototypes.to(runtime.device),
        method_name=method_name,
        method=_build_method(method_name, encoder.dim, settings.seed).to(runtime.device),
    )


def build_from_detector(model: Model, method_name: str) -> ClassifierModel:
    """A classifier on the detector's pretrained backbone and frozen embedding."""
    if not isinstance(model.backbone, FrozenBackbone):
        raise ConfigError("A classifier needs a frozen backbone, which the preset `paper` lacks.")
    encoder = FrozenEncoder(
        backbone=remove_adapter(model.backbone), embedding=model.frozen_embedding
    )
    classifier = build_classifier(
        model.settings, model.runtime, encoder, model.networks[0].base_prototypes, method_name
    )
    base_classes = [
        name
        for label, name in enumerate(model.classes)
        if model.ood_scorer is None or not model.ood_scorer.has_supports[label]
    ]
    return replace(classifier, training_classes=base_classes, preset_settings=model.preset_settings)


def build_conv4_classifier(
    settings: Settings, device: str | None, method_name: str
) -> ClassifierModel:
    with use_seed(settings.seed):
        encoder_class = WideConv4 if settings.classify.encoder == "conv4-wide" else Conv4
        encoder = encoder_class(side=settings.classify.side)
    encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    runtime = choose_runtime(device, settings.precision)
    return build_classifier(settings, runtime, encoder, torch.zeros(0, encoder.dim), method_name)
