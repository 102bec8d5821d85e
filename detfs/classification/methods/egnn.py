"""The edge-labeling graph neural network (Kim et al. 2019)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detfs.classification.methods.base import Method, Supports
from detfs.classification.methods.siamese_network import compute_balanced_bce

LAYER_LOSS_WEIGHTS = (0.5, 0.5, 1.0)
NODE_WIDTHS = (192, 96)
EDGE_WIDTHS = (192, 192, 96, 96)
EPSILON = 1e-6
MIN_JOINT_QUERIES = 10  # fewer do not show whether a batch is balanced
MAX_SKEW = 1 / 3  # see `compute_skew`; with two classes, a ratio of 2 to 1


def initialize_edges(one_hot_labels: Tensor) -> Tensor:
    """(G, 2, V, V) "same" and "different" edges, from the nodes' (G, V, N) `one_hot_labels`."""
    is_labeled = one_hot_labels.sum(2)
    same = torch.where(
        is_labeled[:, :, None] * is_labeled[:, None] > 0, one_hot_labels @ one_hot_labels.mT, 0.5
    )
    return _set_self_loops(torch.stack([same, 1 - same], dim=1))


def build_identity(edges: Tensor) -> Tensor:
    return torch.eye(edges.shape[-1], device=edges.device)


def _remove_self_loops(edges: Tensor) -> Tensor:
    return edges * (1 - build_identity(edges))


def _set_self_loops(edges: Tensor) -> Tensor:
    """Set each self-loop to "same"."""
    return _remove_self_loops(edges) + torch.stack(
        [build_identity(edges), 0 * build_identity(edges)]
    )


def aggregate_neighbors(nodes: Tensor, edges: Tensor) -> Tensor:
    """(G, 2, V, D) each node's means of the others, weighted by either channel."""
    return F.normalize(_remove_self_loops(edges), p=1, dim=3) @ nodes[:, None]


def update_edges(edges: Tensor, similarity: Tensor) -> Tensor:
    """Weight (G, 2, V, V) edges by a (G, V, V) similarity, so that each row keeps its sum."""
    edges = _remove_self_loops(edges)
    weighted = F.normalize(torch.stack([similarity, 1 - similarity], dim=1) * edges, p=1, dim=3)
    updated = F.normalize(weighted * edges.sum(3, keepdim=True) + EPSILON, p=1, dim=1)
    return _set_self_loops(updated)


def compute_edge_loss(
    same_edges: Sequence[Tensor], supports: Supports, query_labels: Tensor, edge_mask: Tensor
) -> Tensor:
    """The weighted sum over the layers of the balanced BCE of their (G, V, V) "same" edges.

    `query_labels` are (G, Q, N) one-hot. Self-loops, the edges of unlabeled supports, and those
    that are 0 in `edge_mask` are excluded.
    """
    labels = torch.cat([supports.one_hot_labels, query_labels], dim=1)
    is_labeled = labels.sum(2)
    edge_mask = _remove_self_loops(edge_mask * is_labeled[:, :, None] * is_labeled[:, None])
    terms = [
        weight * compute_balanced_bce(same, labels @ labels.mT, edge_mask)
        for weight, same in zip(LAYER_LOSS_WEIGHTS, same_edges, strict=True)
    ]
    return torch.stack(terms).sum()


def _build_blocks(*widths: int) -> nn.Sequential:
    """In eval mode batch norm uses running statistics, so nothing leaks between graphs."""
    blocks = nn.Sequential()
    for input_dim, width in pairwise(widths):
        linear = nn.Linear(input_dim, width, bias=False)
        blocks.extend([linear, nn.BatchNorm1d(width), nn.LeakyReLU()])
    return blocks


class _Layer(nn.Module):
    """Updates the nodes, and then the edges."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.node_network = _build_blocks(3 * dim, *NODE_WIDTHS)
        self.edge_network = _build_blocks(NODE_WIDTHS[-1], *EDGE_WIDTHS)
        self.edge_network.append(nn.Linear(EDGE_WIDTHS[-1], 1))

    def forward(self, nodes: Tensor, edges: Tensor, is_labeled: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([nodes, *aggregate_neighbors(nodes, edges).unbind(1)], dim=2)
        nodes = self.node_network(inputs.flatten(0, 1)).unflatten(0, nodes.shape[:2])
        differences = (nodes[:, :, None] - nodes[:, None]).abs()
        logits = self.edge_network(differences.flatten(0, 2)).view(differences.shape[:3])
        return nodes, update_edges(edges, logits.sigmoid())


class EGNN(Method):
    """Non-transductive: one graph for each query. No weight depends on the number of ways."""

    needs_training = True
    max_supports = 200  # The cost of a query is quadratic in this.
    max_pairs: ClassVar[int] = 200_000  # of nodes, in the graphs that are classified at once

    def __init__(self, *, dim: int) -> None:
        super().__init__(dim=dim)
        self.layers = nn.ModuleList(
            self._build_layer(index, dim) for index in range(len(LAYER_LOSS_WEIGHTS))
        )

    def _build_layer(self, index: int, dim: int) -> nn.Module:
        return _Layer(NODE_WIDTHS[-1] if index else dim)

    def _build_graphs(
        self, supports: Supports, queries: Tensor, *, is_joint: bool
    ) -> tuple[Supports, Tensor]:
        if is_joint:
            return supports, queries
        copies = (field.repeat_interleave(queries.shape[1], 0) for field in vars(supports).values())
        return Supports(*copies), queries.flatten(0, 1)[:, None]

    def _predict_same_edges(self, supports: Supports, queries: Tensor) -> list[Tensor]:
        """Each layer's (G, V, V) "same" edges among the supports and then the queries."""
        nodes = torch.cat([supports.features, queries], dim=1)
        one_hot_labels = F.pad(supports.one_hot_labels, (0, 0, 0, queries.shape[1]))
        edges, same_edges = initialize_edges(one_hot_labels), []
        for layer in self.layers:
            nodes, edges = layer(nodes, edges, one_hot_labels.sum(2))
            same_edges.append(edges[:, 0])
        return same_edges

    def forward(self, support_state: Supports, queries: Tensor) -> Tensor:
        return self._compute_logits(support_state, queries, is_joint=False)

    def _compute_votes(self, same_edges: Tensor, supports: Supports) -> Tensor:
        """(G, Q, N) logarithms of a query's mean "same" edge to each class's labeled supports."""
        support_count = supports.features.shape[1]
        return (same_edges[:, support_count:, :support_count] @ supports.mean_weights).log()

    def _compute_logits(
        self, support_state: Supports, queries: Tensor, *, is_joint: bool
    ) -> Tensor:
        supports, rows = self._build_graphs(support_state, queries, is_joint=is_joint)
        batch_size = max(1, self.max_pairs // (supports.features.shape[1] + rows.shape[1]) ** 2)
        votes = []
        for start in range(0, len(rows), batch_size):
            graphs = slice(start, start + batch_size)
            chunk = Supports(supports.features[graphs], supports.one_hot_labels[graphs])
            same_edges = self._predict_same_edges(chunk, rows[graphs])[-1]
            votes.append(self._compute_votes(same_edges, chunk))
        return torch.cat(votes).view(*queries.shape[:2], -1)

    def compute_loss(self, supports: Supports, queries: Tensor, labels: Tensor) -> Tensor:
        supports, queries = self._build_graphs(supports, queries, is_joint=self.is_transductive)
        query_labels = F.one_hot(
            labels.reshape(queries.shape[:2]), supports.one_hot_labels.shape[2]
        )
        same_edges = self._predict_same_edges(supports, queries)
        return self._compute_graph_loss(same_edges, supports, query_labels.to(queries))

    def _compute_graph_loss(
        self, same_edges: list[Tensor], supports: Supports, query_labels: Tensor
    ) -> Tensor:
        """The loss of the edges that touch a query."""
        is_query = F.pad(query_labels.sum(2), (supports.features.shape[1], 0))
        edge_mask = is_query[:, :, None].maximum(is_query[:, None])
        return compute_edge_loss(same_edges, supports, query_labels, edge_mask)


def compute_skew(logits: Tensor) -> Tensor:
    """(B,) imbalance of the classes that (B, Q, N) `logits` predict: 0 if uniform, 1 if all equal.

    It is the total variation distance from the uniform distribution, divided by its maximum.
    """
    class_count = logits.shape[2]
    fractions = F.one_hot(logits.argmax(2), class_count).float().mean(1)
    return (class_count * fractions - 1).abs().sum(1) / (2 * max(1, class_count - 1))


class TransductiveEGNN(EGNN):
    """All queries are in one graph, which assumes that the classes are about equally frequent.

    On a skewed batch that graph moves queries of the frequent class to the rare ones. Such a batch
    gets the inductive logits, and a balanced one gets the mean of both forms' logits.
    """

    is_transductive = True

    def forward(self, support_state: Supports, queries: Tensor) -> Tensor:
        return self.classify_batch(support_state, queries)[0]

    def classify_batch(self, support_state: Supports, queries: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, Q, N) logits, and (B,) whether the joint graph contributed to them."""
        logits = super().forward(support_state, queries)
        is_joint = (compute_skew(logits) <= MAX_SKEW) & (queries.shape[1] >= MIN_JOINT_QUERIES)
        if is_joint.any():
            joint_logits = self._compute_logits(support_state, queries, is_joint=True)
            logits = torch.where(is_joint[:, None, None], (logits + joint_logits) / 2, logits)
        return logits, is_joint


class JointEGNN(TransductiveEGNN):
    """The published transductive form: one graph of all queries, whatever their classes."""

    def classify_batch(self, support_state: Supports, queries: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._compute_logits(support_state, queries, is_joint=True)
        return logits, logits.new_ones(len(logits), dtype=torch.bool)
