import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from detfs import Detector
from detfs.errors import DatasetError
from detfs.io.dataset_writer import write_dataset
from detfs.task_transfer.correlations import read_correlations
from detfs.task_transfer.meta_network import (
    MetaNetwork,
    TransferConfig,
    compute_branch_inputs,
    compute_consistency_loss,
    compute_parameter_loss,
    train_meta_network,
)
from detfs.task_transfer.tasks import Tasks
from detfs.task_transfer.transfer import estimate_calibration

TABLE = ",scratch,dent,rust,pit\nscratch,1,.2,.1,0\ndent,.2,1,.3,.9\nrust,.1,.3,1,.4\n"


def test_losses_equal_hand_computed_values():
    heads = torch.eye(2)
    tasks = Tasks(heads, heads, torch.arange(2), torch.zeros(0, 2))
    predicted = torch.tensor([[0.6, 0.8], [0.8, 0.6]])
    # A box has cosine 0.6 to its predicted head, and 0 to the other known head, which is 1/e.
    positive_logit = 15 * (math.exp(-0.4) - math.exp(-1))
    # To the other predicted head it has cosine 0.8, and its own known head is then the rival.
    negative_logit = 15 * (math.exp(-0.2) - 1)
    expected = math.log1p(math.exp(negative_logit - positive_logit))

    assert compute_parameter_loss(predicted, heads).item() == pytest.approx(0.4**2 + 0.8**2)
    assert compute_consistency_loss(predicted, tasks, sigma=1).item() == pytest.approx(
        expected, rel=1e-4
    )
    assert estimate_calibration(predicted, tasks, sigma=1).bias == pytest.approx(-positive_logit)


def test_kriging_weights_equal_hand_computed_values():
    # Tasks 0 and 1 are duplicates. With the ridge, equal residuals need weights 11, 11 and 21.
    known = torch.tensor([[1.0, 1, 0], [1, 1, 0], [0, 0, 1]])

    features = compute_branch_inputs(known, torch.zeros(1, 3)).features[0]

    assert (features[:, 0] + features[:, 2]).tolist() == pytest.approx(
        [11 / 43, 11 / 43, 21 / 43], abs=1e-5
    )


def test_transfer_mode_inputs_equal_those_of_removed_task():
    vectors = F.normalize(torch.randn(5, 8, generator=torch.Generator().manual_seed(0)))
    known = vectors @ vectors.T

    actual = compute_branch_inputs(known, None).features[0, 1:]

    torch.testing.assert_close(
        actual, compute_branch_inputs(known[1:, 1:], known[:1, 1:]).features[0], atol=1e-4, rtol=0
    )


def test_transfer_mode_does_not_read_own_head():
    torch.manual_seed(0)
    network, heads, correlations = MetaNetwork(4), torch.randn(4, 6), torch.rand(4, 4)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter)
    changed = torch.cat([torch.randn(1, 6), heads[1:]])

    outputs = [
        [
            network(rows, compute_branch_inputs(correlations, targets))[0]
            for rows in (heads, changed)
        ]
        for targets in (None, correlations.T)
    ]

    torch.testing.assert_close(*outputs[0])
    assert not torch.allclose(*outputs[1])


@pytest.mark.parametrize("consistency_weight", [0, 1000])
def test_training_lowers_dominant_loss_of_transfer_mode(consistency_weight):
    torch.manual_seed(0)
    heads = F.normalize(torch.randn(12, 16) + 0.5, dim=1)
    names = F.normalize(heads + 0.2 * torch.randn(12, 16), dim=1)
    tasks, correlations = Tasks(heads, heads, torch.arange(12), torch.zeros(0, 16)), names @ names.T
    inputs = compute_branch_inputs(correlations, None)
    config = TransferConfig(steps=30, consistency_weight=consistency_weight)

    networks = MetaNetwork(12), train_meta_network(tasks, correlations, config, sigma=1)

    before, after = (
        compute_consistency_loss(predicted, tasks, sigma=1)
        if consistency_weight
        else compute_parameter_loss(predicted, heads)
        for predicted in (network(heads, inputs) for network in networks)
    )
    assert after < before


def test_read_correlations_selects_by_name_and_rejects_bad_tables(tmp_path):
    (path := tmp_path / "table.csv").write_text(TABLE)

    actual = read_correlations(path, ["Rust", "dent"], ["pit"])

    torch.testing.assert_close(actual, torch.tensor([[1, 0.3, 0.4], [0.3, 1, 0.9]]))
    for text, message in (
        (TABLE.replace("pit", "hole"), "no class 'pit'"),
        (TABLE.replace(".9", "9"), "from -1 to 1"),
        (TABLE.replace(",.9", ""), "from -1 to 1"),
        ("", "not a CSV table"),
    ):
        path.write_text(text)
        with pytest.raises(DatasetError, match=message):
            read_correlations(path, ["rust", "dent"], ["pit"])


def test_tool_adds_class_and_leaves_known_detections_unchanged(run_tool, tiny_model, make_dataset):
    dataset = make_dataset(2)
    write_dataset(dataset, Path("data"), copy_images=True)
    Path("table.csv").write_text(TABLE)
    options = ["data=data", "novel=[pit]", "correlations=table.csv", "ttnet.steps=2"]

    run_tool("transfer_task", *options, f"model={tiny_model}", "out=new.safetensors")

    detectors = Detector.load(tiny_model), Detector.load("new.safetensors")
    before, after = (d.predict(dataset.images[0].source, threshold=0) for d in detectors)
    assert detectors[1].classes == [*detectors[0].classes, "pit"]
    assert detectors[1].model.get_box_counts()["pit"] == 0
    assert detectors[1].model.get_calibration("pit").bias
    assert len(after["pit"])
    np.testing.assert_array_equal(after[detectors[0].classes].boxes, before.boxes)
