import math

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

from detfs.classification import localization
from detfs.classification.encoders import WideConv4
from detfs.classification.episodes import build_supports
from detfs.classification.laso import LaSO
from detfs.classification.methods import egnn, linear_probe
from detfs.classification.methods.base import Supports
from detfs.classification.methods.prototypical_network import compute_folded_distances
from detfs.classification.methods.registry import METHODS

DIM = 16


def generate_episodes(ways=3, shots=2, queries=4, noise=0.1, count=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    centers = F.normalize(torch.randn(count, ways, 1, DIM, generator=generator), dim=3)
    perturbation = noise * torch.randn(count, ways, shots + queries, DIM, generator=generator)
    samples = F.normalize(centers + perturbation, dim=3)
    labels = torch.arange(ways).repeat_interleave(queries).expand(count, -1)
    return build_supports(samples[:, :, :shots], shots), samples[:, :, shots:].flatten(1, 2), labels


def build_method(name, perturb=False):
    torch.manual_seed(0)
    method = METHODS[name](dim=DIM)
    if name.startswith("egnn"):  # At its initial running statistics, batch norm shrinks the signal.
        for module in method.modules():
            module.momentum = 1
        method.compute_loss(*generate_episodes(noise=0.3))
        return method.eval()
    method.eval()
    for parameter in method.parameters() if perturb else ():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return method


@torch.no_grad()
def compute_logits(method, supports, queries):
    return method(method.fit_supports(supports), queries)


@pytest.mark.parametrize("ways", [2, 7])
@pytest.mark.parametrize("name", [name for name in METHODS if not name.startswith("egnn")])
def test_method_classifies_separable_classes_for_any_way_count(name, ways):
    supports, queries, labels = generate_episodes(ways, noise=0.05)

    assert compute_logits(build_method(name), supports, queries).argmax(2).equal(labels)


@pytest.mark.parametrize("name", METHODS)
def test_compute_loss_decreases_after_gradient_step_on_queries(name):
    method, (supports, queries, labels) = build_method(name), generate_episodes(noise=0.4)
    loss = method.compute_loss(supports, queries.requires_grad_(), labels)

    (gradient,) = torch.autograd.grad(loss, queries)

    assert method.compute_loss(supports, queries - 0.01 * gradient / gradient.norm(), labels) < loss


@pytest.mark.parametrize("name", METHODS)
def test_method_is_permutation_equivariant(name):
    method, (supports, queries, _) = build_method(name, perturb=True), generate_episodes(noise=0.3)
    support_order, query_order, class_order = (
        torch.randperm(6),
        torch.randperm(12),
        torch.tensor([2, 0, 1]),
    )
    shuffled = Supports(
        supports.features[:, support_order],
        supports.one_hot_labels[:, support_order][..., class_order],
    )

    expected = compute_logits(method, supports, queries)[:, query_order][..., class_order]

    torch.testing.assert_close(
        compute_logits(method, shuffled, queries[:, query_order]), expected, atol=5e-3, rtol=0
    )


@pytest.mark.parametrize("name", METHODS)
def test_logits_depend_on_other_queries_only_if_transductive(name, monkeypatch):
    method, (supports, queries, _) = build_method(name, perturb=True), generate_episodes(noise=0.3)
    first = Supports(supports.features[:1], supports.one_hot_labels[:1])
    monkeypatch.setattr(egnn, "MAX_SKEW", 1)  # An untrained EGNN's predictions may be skewed.

    batched_logits, single_logits = (
        compute_logits(method, supports, queries),
        compute_logits(method, first, queries[:1, :1]),
    )

    assert (
        torch.allclose(batched_logits[:1, :1], single_logits, atol=2e-3) != method.is_transductive
    )


@pytest.mark.parametrize("name", METHODS)
def test_logits_are_independent_of_withheld_labels(name):
    method, (supports, queries, _) = (
        build_method(name, perturb=True),
        generate_episodes(shots=3, noise=0.3),
    )
    features = supports.features.unflatten(1, (3, 3))
    relabeled = torch.cat([features[:, :, :1], features[:, :, 1:].roll(1, dims=1)], dim=2)

    first, second = (
        compute_logits(method, build_supports(rows, 1), queries) for rows in (features, relabeled)
    )

    torch.testing.assert_close(first, second, atol=5e-3, rtol=0)
    ignores_unlabeled = torch.allclose(
        first, compute_logits(method, build_supports(features[:, :, :1], 1), queries), atol=5e-3
    )
    assert ignores_unlabeled != name.startswith(("egnn", "graph"))


@pytest.mark.parametrize(
    ("name", "expected_log_odds"),
    [
        ("nearest", 20 * (0.8 + 0.6)),
        ("prototypical", 10 * (3.2 - (0.1**2 + 0.3**2))),
        ("imprinting", 20 * (0.7 / 0.5**0.5 + 0.6)),
        ("matching", math.log((math.exp(16) + math.exp(12)) / 2) + 12),
        ("repmet", 15 * (math.exp(-0.2) - math.exp(-1.6))),
    ],
)
def test_logits_match_hand_computed_values(name, expected_log_odds):
    supports = Supports(
        torch.tensor([[[1.0, 0], [0, 1], [-1, 0]]]), torch.tensor([[[1.0, 0], [1, 0], [0, 1]]])
    )

    ((first, second),) = compute_logits(
        METHODS[name](dim=2), supports, torch.tensor([[[0.6, 0.8]]])
    )[0]

    assert first - second == pytest.approx(expected_log_odds, abs=1e-3)


@pytest.mark.parametrize("shots", [2, 10])
def test_linear_probe_matches_sklearn_logistic_regression(shots):
    supports, queries, _ = generate_episodes(shots=shots, noise=0.3, count=1)
    center = supports.features[0].mean(0)
    reference = LogisticRegression(
        C=1 / (linear_probe.L2_PENALTY * 3 * shots), fit_intercept=False, tol=1e-8
    )
    reference.fit(supports.features[0] - center, supports.one_hot_labels[0].argmax(1))

    probabilities = compute_logits(build_method("linear"), supports, queries)[0].softmax(1)

    assert probabilities.numpy() == pytest.approx(
        reference.predict_proba(queries[0] - center), abs=2e-3
    )


def test_maml_gradient_matches_finite_difference_only_if_second_order():
    supports, queries, labels = generate_episodes(noise=0.4)
    supports = Supports(supports.features.double(), supports.one_hot_labels.double())

    def compute_gradient_error(name):
        method = build_method(name, perturb=True).double()
        (gradient,) = torch.autograd.grad(
            initial_loss := method.compute_loss(supports, queries.double(), labels), method.outer
        )
        method.outer.data += 1e-7 * gradient
        finite_difference = (
            method.compute_loss(supports, queries.double(), labels) - initial_loss
        ) / 1e-7
        return abs(finite_difference.item() / gradient.square().sum().item() - 1)

    assert compute_gradient_error("maml") < 1e-3 < compute_gradient_error("maml-first-order")


def test_compute_folded_distances_uses_leave_one_out_prototypes():
    batch = Supports(
        torch.tensor([[[0.0], [1], [5], [9]]]), F.one_hot(torch.tensor([[0, 0, 0, 1]])).float()
    )

    assert compute_folded_distances(batch)[0, :3].tolist() == [[9, 81], [2.25, 64], [20.25, 16]]


def test_egnn_edges_and_aggregation_match_hand_computed_values():
    edges = egnn.initialize_edges(torch.tensor([[[1.0, 0], [0, 1], [0, 0]]]))
    similarity = torch.tensor([[[1, 0.5, 0.8], [0.5, 1, 0.2], [0.8, 0.2, 1]]])

    same, different = egnn.aggregate_neighbors(torch.tensor([[[3.0], [6], [9]]]), edges)[0, :, :, 0]
    updated = egnn.update_edges(edges, similarity)[0, 0]

    assert edges[0, 0].tolist() == [[1, 0, 0.5], [0, 1, 0.5], [0.5, 0.5, 1]]
    assert same.tolist() == [9, 9, 4.5] and different.tolist() == pytest.approx([7, 5, 4.5])
    # Row 0: u1 = 0.5, and u2 = 1.5 * 0.1 / (0.5 + 0.1).
    assert updated[0].tolist() == pytest.approx([1, 0, 2 / 3], abs=1e-5)
    assert updated[2].tolist() == pytest.approx([0.8, 0.2, 1], abs=1e-5)


def test_egnn_has_published_layer_widths():
    method = METHODS["egnn"](dim=WideConv4(side=84).dim)

    def list_shapes(network):
        return [tuple(m.weight.shape) for m in network if isinstance(m, torch.nn.Linear)]

    assert [list_shapes(layer.node_network) for layer in method.layers] == [
        [(192, 3 * dim), (96, 192)] for dim in (128, 96, 96)
    ]
    assert [shape[0] for shape in list_shapes(method.layers[2].edge_network)] == [
        192,
        192,
        96,
        96,
        1,
    ]


def test_egnn_loss_balances_edges_that_touch_a_query():
    # The nodes are supports of classes 0 and 1, an unlabeled support, and a query of class 0.
    supports = Supports(torch.zeros(1, 3, 1), torch.tensor([[[1.0, 0], [0, 1], [0, 0]]]))
    same = torch.full((1, 4, 4), 0.123)
    same[0, 3, :2], same[0, :2, 3] = torch.tensor([0.8, 0.1]), torch.tensor([0.5, 0.6])

    loss = METHODS["egnn"](dim=1)._compute_graph_loss([same] * 3, supports, torch.eye(2)[None, :1])

    assert loss == pytest.approx(-2 * (math.log(0.8 * 0.5) + math.log(0.9 * 0.4)) / 2)


@pytest.mark.parametrize("name", ["egnn", "egnn-joint"])
def test_egnn_learns_to_classify_unseen_classes_with_other_way_count(name):
    method = build_method(name).train()
    optimizer = torch.optim.Adam(method.parameters(), 0.003)
    for seed in range(1, 41):
        optimizer.zero_grad()
        method.compute_loss(*generate_episodes(shots=1, queries=1, count=8, seed=seed)).backward()
        optimizer.step()
    supports, queries, labels = generate_episodes(ways=4, shots=1, queries=1, count=20)

    predictions = compute_logits(method.eval(), supports, queries).argmax(2)

    assert (predictions == labels).float().mean() > 0.8


def test_predict_masks_separates_foreground_from_background():
    maps = torch.tensor([[[1.0, 0], [1, 0], [0, 1], [0, 1]]])
    localizer = localization.fit_localizer(maps, torch.tensor([[1.0, 1, 0, 0]]))

    masks = localization.predict_masks(maps, localizer)

    assert localization.compute_masked_means(maps, masks)[0].tolist() == pytest.approx(
        [1, 0, 0, 1], abs=1e-6
    )
    uniform_masks = torch.full((1, 1, 2), 0.5)
    assert localization.pool_covariance(torch.tensor([[[2.0, -8]]]), uniform_masks).tolist() == [
        [1, -2, -2, 4]
    ]


def test_laso_starts_at_residuals_and_set_loss_does_not_train_classifier():
    laso = LaSO(dim=2, class_count=2, width=4)
    x, y = torch.tensor([[3.0, 1], [0, 2]]), torch.tensor([[1.0, 2], [0, 1]])

    losses = laso.compute_losses(x, y, torch.eye(2), torch.ones(2, 2))
    losses["sets"].backward()

    assert laso.networks["subtraction"](x, y).tolist() == [[2, 0], [0, 1]]
    assert losses["symmetry"] == losses["collapse"] == 0
    assert (
        laso.classifier.weight.grad is None and laso.networks["union"].blocks[-1].weight.grad.any()
    )


def test_compute_skew_is_zero_for_uniform_and_one_for_single_class_predictions():
    labels = torch.tensor([[0, 1, 2, 0, 1, 2], [0, 0, 0, 1, 1, 1], [2, 2, 2, 2, 2, 2]])

    assert egnn.compute_skew(F.one_hot(labels).float()).tolist() == pytest.approx([0, 0.5, 1])


@pytest.mark.parametrize(
    ("query_indices", "expected_joint"),
    [
        (range(12), False),  # one class
        (range(22), False),  # two of three classes
        (range(0, 36, 4), False),  # balanced, but fewer than MIN_JOINT_QUERIES
        (range(0, 36, 3), True),
    ],
)
def test_transductive_graph_returns_inductive_logits_for_skewed_or_small_batch(
    query_indices, expected_joint
):
    supports, queries, _ = generate_episodes(queries=12)
    queries = queries[:, list(query_indices)]

    inductive, transductive = (
        compute_logits(build_method(name), supports, queries)
        for name in ("graph-prototypes", "graph-prototypes-transductive")
    )

    assert torch.equal(inductive, transductive) != expected_joint


def test_transductive_graph_is_as_accurate_as_inductive_on_noisy_one_class_batches():
    supports, queries, labels = generate_episodes(ways=5, shots=1, queries=12, noise=0.3, count=40)
    queries, labels = queries[:, :12], labels[:, :12]

    inductive, transductive = (
        (compute_logits(build_method(name), supports, queries).argmax(2) == labels).float().mean()
        for name in ("graph-prototypes", "graph-prototypes-transductive")
    )

    assert 0.4 < inductive < 0.9 and transductive >= inductive - 0.02
