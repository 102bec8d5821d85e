"""Few-shot multi-label classification with LaSO's synthetic samples, and retrieval by label set."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.classification.laso import OPERATIONS, LaSO, MultiLabelProbe, rectify_features
from detfs.classification.multi_label_samples import MultiLabelSamples

SYNTHETIC_SAMPLE_COUNT = 200  # added to the supports
L2_PENALTY = 1.0  # the weight of half the squared norm, relative to the supports' summed loss


def sample_support_pairs(
    supports: MultiLabelSamples, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """The (2, P, D) features and (2, P, C) labels of random pairs."""
    pairs = torch.from_numpy(rng.integers(len(supports.labels), size=(2, SYNTHETIC_SAMPLE_COUNT)))
    return supports.features[pairs], supports.labels[pairs]


@torch.no_grad()
def fit_probe(
    supports: MultiLabelSamples,
    classes: list[str],
    laso: LaSO | None,
    operation_name: str | None,
    rng: np.random.Generator,
) -> MultiLabelProbe:
    """Fit to unrectified `supports` and, with `laso`, to the operation on their pairs."""
    median = torch.zeros_like(supports.features[0]) if laso is None else laso.median
    # The zero feature has the empty label set. Without that row, the absence of one class could be
    # learned as the presence of another.
    rows = (F.pad(column, (0, 0, 0, 1)) for column in vars(supports.rectify(median)).values())
    supports = synthetic_samples = MultiLabelSamples(*rows)
    if laso is not None and operation_name is not None:
        features, labels = sample_support_pairs(supports, rng)
        synthetic_samples = MultiLabelSamples(
            laso.networks[operation_name](*features), OPERATIONS[operation_name].analytic(*labels)
        )
    return MultiLabelProbe(classes, median, fit_logistic_regression(supports, synthetic_samples))


def fit_logistic_regression(
    supports: MultiLabelSamples, synthetic_samples: MultiLabelSamples
) -> Tensor:
    """(1 + D, C) biases and weights. Both sample sets have the same total weight."""
    center = supports.features.mean(0)
    weights = center.new_zeros(len(center) + 1, supports.labels.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=50, line_search_fn="strong_wolfe")

    def compute_loss_and_gradient() -> Tensor:
        optimizer.zero_grad()
        support_loss, synthetic_loss = (
            F.binary_cross_entropy_with_logits(
                (samples.features - center) @ weights[1:] + weights[0], samples.labels
            )
            for samples in (supports, synthetic_samples)
        )
        data_loss = (support_loss + synthetic_loss) * supports.labels.numel() / 2
        loss = data_loss + L2_PENALTY * weights[1:].square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(compute_loss_and_gradient)
    return torch.cat([weights[:1] - center @ weights[1:], weights[1:]]).detach()


@torch.no_grad()
def compute_retrieval_scores(
    laso: LaSO, operation_name: str, pair: Tensor, gallery: Iterable[Tensor]
) -> list[float]:
    """The cosine of each (D,) `gallery` feature to the operation's result for the (2, D) `pair`."""
    query = laso.networks[operation_name](*rectify_features(pair, laso.median)[:, None])[0]
    return [
        float(F.cosine_similarity(query, rectify_features(features, laso.median), dim=0))
        for features in gallery
    ]
