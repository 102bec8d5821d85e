"""Whitened class means, refined on EGNN's graph. This is detfs's own method, for frozen features.

In place of each of EGNN's two networks it has an analytic update plus a zero-initialized MLP, so
training on a few base classes keeps the features' generalization to other classes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detfs.classification.methods.base import LearnedScale, Supports
from detfs.classification.methods.egnn import (
    EGNN,
    EPSILON,
    TransductiveEGNN,
    aggregate_neighbors,
    build_identity,
    compute_edge_loss,
    update_edges,
)

NODE_WIDTH, EDGE_WIDTH = 96, 16
RIDGE_PENALTY = 0.3


def _build_mlp(input_dim: int, width: int, output_dim: int) -> nn.Sequential:
    # Batch normalization would leak information between the graphs of a batch.
    output_layer = nn.Linear(width, output_dim)
    nn.init.zeros_(output_layer.weight)
    nn.init.zeros_(output_layer.bias)
    return nn.Sequential(
        nn.Linear(input_dim, width), nn.LayerNorm(width), nn.LeakyReLU(), output_layer
    )


def compute_soft_class_means(nodes: Tensor, edges: Tensor, is_labeled: Tensor) -> Tensor:
    """For a labeled node, the mean of its class and its soft-assigned nodes; otherwise the node.

    In `aggregate_neighbors`, the many uncertain edges outweigh a support's few certain ones.
    """
    same_class = (edges[:, 0] == 1) * (is_labeled[:, :, None] * is_labeled[:, None])
    fixed_weights = same_class + build_identity(edges) * (1 - is_labeled[:, None])
    odds = (edges[:, 0] + EPSILON) / (edges[:, 1] + EPSILON)
    soft_assignments = F.normalize(odds * is_labeled[:, None], p=1, dim=2) * (
        1 - is_labeled[:, :, None]
    )
    return F.normalize(fixed_weights + fixed_weights @ soft_assignments.mT, p=1, dim=2) @ nodes


class _Layer(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.aggregation_weights = nn.Parameter(torch.tensor([0.0, -0.8]))  # "same", "different"
        self.node_network = _build_mlp(3 * dim, NODE_WIDTH, dim)
        self.similarity_affine = nn.Parameter(torch.tensor([2.0, -3.0]))
        self.projection = nn.Linear(dim, EDGE_WIDTH, bias=False)
        self.edge_network = _build_mlp(EDGE_WIDTH, EDGE_WIDTH, 1)

    def forward(self, nodes: Tensor, edges: Tensor, is_labeled: Tensor) -> tuple[Tensor, Tensor]:
        same, different = aggregate_neighbors(nodes, edges).unbind(1)
        same_weight, different_weight = self.aggregation_weights
        class_means = compute_soft_class_means(nodes, edges, is_labeled)
        analytic = class_means + same_weight * same + different_weight * different
        learned = self.node_network(torch.cat([nodes, same, different], dim=2))
        nodes = F.normalize(analytic + learned / NODE_WIDTH, dim=2)

        cosines, projected = nodes @ nodes.mT, self.projection(nodes)
        slope, bias = self.similarity_affine
        analytic = slope * F.layer_norm(cosines, cosines.shape[1:]) + bias
        learned = self.edge_network((projected[:, :, None] - projected[:, None]).abs())[..., 0]
        return nodes, update_edges(edges, (analytic + learned / EDGE_WIDTH).sigmoid())


def _suppress_within_class_variance(supports: Supports, queries: Tensor) -> tuple[Supports, Tensor]:
    """Shrink the directions in which the supports of one class differ."""
    residuals = (
        supports.features - supports.one_hot_labels @ supports.class_means
    ) * supports.one_hot_labels.sum(2, keepdim=True)
    inverse = torch.linalg.solve(
        residuals @ residuals.mT + RIDGE_PENALTY * build_identity(residuals.mT), residuals
    )
    support_features, queries = (
        rows - rows @ residuals.mT @ inverse for rows in (supports.features, queries)
    )
    return Supports(support_features, supports.one_hot_labels), queries


class GraphPrototypes(EGNN):
    max_supports = 500
    max_pairs = 1_000_000

    def __init__(self, *, dim: int) -> None:
        super().__init__(dim=dim)
        self.scale = LearnedScale(1.0)

    def _build_layer(self, index: int, dim: int) -> nn.Module:
        return _Layer(dim)

    def _build_graphs(
        self, supports: Supports, queries: Tensor, *, is_joint: bool
    ) -> tuple[Supports, Tensor]:
        supports, queries = _suppress_within_class_variance(supports, queries)
        return super()._build_graphs(supports, queries, is_joint=is_joint)

    def _compute_votes(self, same_edges: Tensor, supports: Supports) -> Tensor:
        return self.scale(super()._compute_votes(same_edges, supports))

    def _compute_graph_loss(
        self, same_edges: list[Tensor], supports: Supports, query_labels: Tensor
    ) -> Tensor:
        """The loss of the edges that start at a query, plus the cross-entropy of its votes."""
        is_query = F.pad(query_labels.sum(2), (supports.features.shape[1], 0))
        edge_loss = compute_edge_loss(same_edges, supports, query_labels, is_query[:, :, None])
        votes = self._compute_votes(same_edges[-1], supports)
        return edge_loss + F.cross_entropy(votes.mT, query_labels.mT)


class TransductiveGraphPrototypes(GraphPrototypes, TransductiveEGNN):
    """`GraphPrototypes` with the inference of `TransductiveEGNN`."""
