"""The memory bank, its threshold and the anomaly metrics, on arrays."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from detfs.anomaly import coreset
from detfs.anomaly.generated_defects import render_defects
from detfs.anomaly.threshold import choose_max_distance, find_outliers
from detfs.data.tiling import compute_tiles
from detfs.inference.anomalies import is_finest_tile, stitch_maps
from detfs.metrics.anomaly import PixelHistograms, compute_auroc
from detfs.metrics.rates import ErrorRate, choose_threshold, compute_min_image_count
from detfs.modeling.anomaly_regions import find_unknown_regions
from detfs.modeling.memory_bank import MemoryBank


def build_coreset(images, **limits):
    builder = coreset.CoresetBuilder(coreset.create_empty_bank(images[:4], block_count=2), **limits)
    for index, tokens in enumerate(images):
        builder.add_image(tokens, index)
    return builder


def generate_tokens(*shape, seed=0):
    return torch.randn(*shape, 128, generator=torch.Generator().manual_seed(seed))


def test_coreset_stays_bounded_and_retains_rare_token():
    images = generate_tokens(1, 8, seed=1) + 0.05 * generate_tokens(200, 8)
    rare, unseen = generate_tokens(2, seed=2)
    images[2, 3] = rare

    bank = build_coreset(list(images), max_entries=64, max_retained_tokens=1).build_bank(0.5)

    assert (len(bank.entries), len(bank.checksums)) == (64, 200)
    scores = bank.compute_scores(torch.stack([rare, images[0, 0], *[unseen] * 3])[None])[0]
    assert (scores >= 0.5).tolist() == [False, False, True, True, True]


def test_build_bank_passes_learned_tokens_outside_subspace():
    images = generate_tokens(30, 40)

    bank = build_coreset(list(images)).build_bank(0.05)

    assert bank.project_tokens(images[-1])[1].min() > 0.05
    assert bank.compute_scores(images).max() < 0.5


def test_compute_held_out_distances_excludes_own_tokens():
    images = generate_tokens(1, 50, seed=1) + 0.05 * generate_tokens(4, 50)
    images[0, 7] = generate_tokens(1, seed=2)

    distances = build_coreset(list(images)).compute_held_out_distances()

    assert find_outliers(distances).tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    "change",
    [
        {"max_distance": torch.tensor(torch.nan)},
        {"offsets": torch.zeros(1)},
        {"mean": torch.ones(2, 3)},
    ],
)
def test_from_state_dict_rejects_invalid_tensors(change):
    state = build_coreset(list(generate_tokens(2, 8))).build_bank(1).state_dict()
    MemoryBank.from_state_dict(state, token_dim=128)

    with pytest.raises(ValueError, match="memory bank"):
        MemoryBank.from_state_dict(state | change, token_dim=128)


def test_compute_scores_subtracts_shift_of_all_tokens_only_up_to_that_of_good_images():
    zeros = torch.zeros(())
    bank = MemoryBank(  # A token's distance is its squared distance to (1, 0).
        torch.tensor([[1.0, 0]]),
        torch.eye(2),
        torch.zeros(1, 2),
        zeros[None],
        zeros[None],
        max_distance=zeros + 0.3,
        max_mean_distance=zeros + 0.4,
        checksums=zeros[None],
    )

    def compute_score(distance):
        cosine = 1 - distance / 2
        return bank.compute_scores(torch.tensor([[[cosine, (1 - cosine**2) ** 0.5]]])).item()

    assert compute_score(0.2) == pytest.approx(1 / (1 + 3**4), rel=1e-4)  # 0.2 - 0.5 * 0.2 = 0.1
    assert compute_score(0.8) == pytest.approx(2**4 / (1 + 2**4))  # 0.8 - 0.5 * 0.4 = 0.6


def test_render_defects_reports_changed_tokens():
    pixels = np.full((14 * 17, 14 * 24, 3), 140, np.uint8)

    rendered, coverage = render_defects(pixels, np.random.default_rng(0))

    changes = np.abs(rendered - pixels.astype(int)).reshape(17, 14, 24, 14, 3).max((1, 3, 4))
    assert 3 <= (coverage > 0).sum() < 100
    assert changes[coverage > 0].min() >= 12 >= changes[coverage == 0].max()


def test_choose_max_distance_follows_generated_defects_within_range():
    distances = list(np.linspace(0.3, 0.4, 16))

    assert choose_max_distance(distances, [0.2, 0.44, 0.6, 0.9], has_classes=False) == 0.44


@pytest.mark.parametrize(
    ("has_classes", "defect_distances", "expected_rate"),
    [(False, [0.1], 0.05), (False, [2], 0.02), (True, [0.1], 0.03), (True, [], 0.01)],
)
def test_choose_max_distance_bounds_false_reject_rate(has_classes, defect_distances, expected_rate):
    samples = np.random.default_rng(0).normal(0.4, 0.06, (300, 216))

    rates = [
        (
            row[16:]
            >= choose_max_distance(list(row[:16]), defect_distances, has_classes=has_classes)
        ).mean()
        for row in samples
    ]

    assert np.mean(rates) == pytest.approx(expected_rate, abs=0.01)


def test_choose_max_distance_ignores_one_outlier():
    distances = list(np.linspace(0.3, 0.4, 15))

    assert choose_max_distance([*distances, 1.5], [], has_classes=False) == pytest.approx(
        choose_max_distance([*distances, 0.4], [], has_classes=False)
    )


def test_choose_max_distance_follows_heavy_tail_of_many_images():
    distances = np.random.default_rng(0).lognormal(-1, 0.5, 21_000)

    max_distance = choose_max_distance(list(distances[:1000]), [], has_classes=False)

    assert 0.02 <= (distances[1000:] >= max_distance).mean() <= 0.04


@pytest.mark.parametrize("size", [(1000, 700), (2501, 333), (90, 4000)])
def test_stitch_maps_reproduces_gradient(size):
    tile_maps = []
    for tile in filter(is_finest_tile, compute_tiles(size, token_count=5000, patch_size=14)):
        (left, top, right, bottom), (columns, rows) = tile.region, np.array(tile.input_size) // 14
        x = (left + (np.arange(columns) + 0.5) * (right - left) / columns) / size[0]
        y = (top + (np.arange(rows) + 0.5) * (bottom - top) / rows) / size[1]
        tile_maps.append((tile, np.float32(x + 2 * y[:, None])))

    stitched = stitch_maps(tile_maps)

    y, x = ((np.arange(length) + 0.5) / length for length in stitched.shape)
    assert len(tile_maps) > 1
    np.testing.assert_allclose(stitched, x + 2 * y[:, None], atol=2 / min(stitched.shape))


def test_compute_auroc_counts_tie_as_half():
    assert compute_auroc([0.1, 0.5], [0.5, 0.9]) == 87.5
    assert compute_auroc([], [0.5]) is None


def test_pixel_histograms_weight_pixels_in_auroc_and_regions_in_aupro():
    histograms = PixelHistograms()
    scores = np.float32([[0.9, 0.9, 0.9, 0.5, 0.1, 0.2, 0.2, 0.2, 0.2, 0.2, 0.2, 0.2, 0.2, 0.2]])
    mask = np.isin(scores, np.float32([0.9, 0.1]))

    histograms.add_image(scores, mask)

    assert histograms.compute_auroc() == pytest.approx(75)
    assert histograms.compute_aupro() == pytest.approx(50)


def test_error_rate_has_clopper_pearson_interval():
    assert ErrorRate(1, 10).interval == pytest.approx((0.253, 44.502), abs=0.001)
    assert ErrorRate(0, 10).interval == pytest.approx((0, 30.85), abs=0.001)
    assert compute_min_image_count(0.05) == 72


def test_choose_threshold_limits_upper_bound_of_rate():
    # The upper bound of 4 errors in 100 is 9.9%, and that of 5 is 11.3%.
    assert choose_threshold(np.arange(100.0), [], 0.1) == 95.5
    assert choose_threshold([1.0, 2.0], [0.0, 6.0], 0.1) == 4


@pytest.mark.parametrize("is_exporting", [False, True])
@pytest.mark.parametrize("density", [0, 0.3, 0.45, 1])
def test_find_unknown_regions_matches_scipy_components(monkeypatch, is_exporting, density):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: is_exporting)
    anomaly_map = torch.rand(48, 40, generator=torch.Generator().manual_seed(0))
    mask = anomaly_map >= 1 - density
    anomaly_map *= mask  # No region extends over cells with a score of 0.
    components, count = ndimage.label(mask.numpy(), np.ones((3, 3)))
    expected = [
        [columns.start, rows.start, columns.stop, rows.stop, anomaly_map[components == index].max()]
        for index, (rows, columns) in enumerate(ndimage.find_objects(components, count), start=1)
    ]

    boxes, scores = find_unknown_regions(anomaly_map, mask, torch.zeros(0, 4))

    assert sorted(torch.column_stack([boxes, scores]).tolist()) == sorted(expected)


def create_anomaly_map(distances):
    """Return one row of scores for `distances`, in units of the threshold."""
    odds = torch.tensor([distances]) ** 4
    return odds / (1 + odds)


def test_find_unknown_regions_extends_peak_over_connected_elevated_cells():
    # The other cells' mean is 0.5, so cells above 0.85 are elevated.
    anomaly_map = create_anomaly_map([0.1, 0.9, 0.9, 1.2, 0.9, 0.1, 0.9, 0.1, 0.1, 0, 0, 0, 0])

    boxes, scores = find_unknown_regions(anomaly_map, anomaly_map >= 0.5, torch.zeros(0, 4))

    assert (boxes.tolist(), scores.tolist()) == ([[1, 0, 5, 1]], [anomaly_map.max()])


def test_find_unknown_regions_limits_box_to_half_of_its_own_peak():
    anomaly_map = create_anomaly_map([0.9, 3, 0.9, 0.1, 0.9, 1.1, *[0.1] * 9])

    boxes, _ = find_unknown_regions(anomaly_map, anomaly_map >= 0.5, torch.zeros(0, 4))

    assert boxes.tolist() == [[1, 0, 2, 1], [4, 0, 6, 1]]


def test_find_unknown_regions_does_not_merge_region_with_known_defect():
    anomaly_map = create_anomaly_map([2, 0.95, 0.95, 0.95, 1.1, *[0.1] * 9])
    known_boxes = torch.tensor([[0.0, 0, 1, 1]])

    boxes, _ = find_unknown_regions(anomaly_map, anomaly_map >= 0.5, known_boxes)

    assert boxes.tolist() == [[3, 0, 5, 1]]
