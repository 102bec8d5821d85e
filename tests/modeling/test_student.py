import torch

from detfs.modeling.student import select_cells


def test_select_cells_ranks_a_weaker_peak_above_the_neighbors_of_a_strong_one():
    heatmap = torch.tensor([[[0.7, 0.9, 0.8, 0.01, 0.3, 0.02, 0.05, 0.0]]])

    scores, indices = select_cells(heatmap, 4)

    assert indices.tolist() == [[1, 4, 2, 0]]
    torch.testing.assert_close(scores, torch.tensor([[0.9, 0.3, 0.8, 0.7]]))


def test_select_cells_returns_every_cell_of_a_small_heatmap():
    heatmap = torch.rand(2, 3, 2, generator=torch.Generator().manual_seed(0))

    assert select_cells(heatmap, 300)[1].sort().values.tolist() == [list(range(6))] * 2
