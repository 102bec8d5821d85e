"""Generated detection tasks: marks, textures and parts on real or procedural backgrounds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from detfs.modeling.targets import IGNORED
from detfs.training.episodic.domains import Domain, Sample

STAMP = 96  # pixels a side of an object before it is scaled
CLASS_COUNT = 5
SHAPES = ("blob", "blob", "ellipse", "ellipse", "rectangle", "ring", "stroke", "specks", "polygon")
FILLS = ("offset", "offset", "solid", "texture", "texture", "object", "object", "noise", "blur")

Floats = NDArray[np.float32]


def choose_one[Item](rng: np.random.Generator, options: Sequence[Item]) -> Item:
    return options[int(rng.integers(len(options)))]


def sample_noise(rng: np.random.Generator, cells: Sequence[int], size: Sequence[int]) -> Floats:
    """Return smooth noise of (width, height) `size` with (rows, columns) `cells` of variation."""
    coarse = rng.standard_normal(cells, np.float32)
    return np.asarray(cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC), np.float32)


def crop_randomly(
    rng: np.random.Generator, image: NDArray[np.uint8], fraction: float, size: Sequence[int]
) -> Floats:
    extent = max(8, int(min(image.shape[:2]) * fraction))
    y, x = (rng.integers(length - extent + 1) for length in image.shape[:2])
    return cv2.resize(image[y : y + extent, x : x + extent], size).astype(np.float32)


def draw_mask(rng: np.random.Generator, shape: str) -> Floats:
    mask = np.zeros((STAMP, STAMP), np.float32)
    radius = np.hypot(*np.meshgrid(*[np.linspace(-1, 1, STAMP, dtype=np.float32)] * 2))
    match shape:
        case "blob":
            mask[(radius + 0.2 * sample_noise(rng, (5, 5), mask.shape) < 0.75) | (radius < 0.3)] = 1
        case "ellipse":
            mask[radius + 0.03 * sample_noise(rng, (4, 4), mask.shape) < 0.92] = 1
        case "ring":
            mask[(radius < 0.95) & (radius > 0.6)] = 1
        case "rectangle":
            mask[2:-2, 2:-2] = 1
        case "specks":
            cells = (int(rng.integers(10, 30)),) * 2
            mask[(sample_noise(rng, cells, mask.shape) > 0.5) & (radius < 0.95)] = 1
        case "stroke":
            heights = 48 + np.cumsum(rng.normal(0, rng.uniform(0, 9), 7))
            points = np.column_stack([np.linspace(4, 92, 7), heights]).clip(4, 92)
            cv2.polylines(mask, [points.astype(np.int32)], False, (1,), int(rng.integers(2, 9)))
        case _:
            angles = np.linspace(0, 2 * np.pi, rng.integers(3, 10), endpoint=False)
            directions = np.column_stack([np.cos(angles), np.sin(angles)])
            points = 48 + 46 * rng.uniform(0.5, 1, (len(angles), 1)) * directions
            cv2.fillPoly(mask, [points.astype(np.int32)], (1,))
    return mask


@dataclass(frozen=True)
class ObjectStyle:
    """The distribution of one class's objects."""

    shape: str
    fill: str
    size: float  # pixels
    size_std: float  # of the logarithm
    log_aspect: float
    angle: float  # degrees
    angle_range: float
    color: NDArray[np.float64]
    offset: NDArray[np.float64]  # added to the background's color
    softness: float  # of the outline, as a fraction of the size
    opacity: float
    margin: float  # of the box around the object, as a fraction of the size
    mask_seed: int | None  # all objects have one outline, if given
    texture: Floats
    examples: Sequence[Floats]  # crops of one real class


def sample_style(rng: np.random.Generator, domains: Sequence[Domain], size: float) -> ObjectStyle:
    shape, domain = choose_one(rng, SHAPES), choose_one(rng, domains)
    is_thin, aspect_std = rng.random() < 0.08, choose_one(rng, [0.15, 0.3, 0.8])
    return ObjectStyle(
        shape=shape,
        fill=choose_one(rng, FILLS),
        size=size * np.exp(rng.normal(0, 0.35)) * (1.7 if shape == "stroke" else 1),
        size_std=choose_one(rng, [0.05, 0.15, 0.3, 0.45]),
        log_aspect=rng.uniform(2, 4) if is_thin else rng.normal(0, aspect_std),
        angle=choose_one(rng, [0, 90]),
        angle_range=choose_one(rng, [0, 5, 20, 180]),
        color=rng.uniform(0, 255, 3),
        offset=choose_one(rng, [-1, 1]) * rng.uniform(12, 70) + rng.normal(0, 10, 3),
        softness=choose_one(rng, [0, 0, 0.01, 0.03, 0.06]),
        opacity=choose_one(rng, [1, 1, 0.8, 0.5]),
        margin=choose_one(rng, [0, 0, 0, 0.05, 0.15, 0.35]),
        mask_seed=int(rng.integers(1 << 30)) if rng.random() < 0.3 else None,
        texture=crop_randomly(
            rng, choose_one(rng, domain.images), rng.uniform(0.1, 0.5), (160, 160)
        ),
        examples=choose_one(rng, domains).crop_objects(rng, choose_one(rng, [1, 8, 24]), STAMP),
    )


class SyntheticTask:
    """A random world of CLASS_COUNT classes, some of which differ in one attribute only."""

    def __init__(
        self, domains: Sequence[Domain], size: tuple[int, int], rng: np.random.Generator
    ) -> None:
        self._size, self._rng = size, rng
        self._background = choose_one(rng, ["fixed", "domain", "domain", "noise", "noise", "lines"])
        self._images = choose_one(rng, domains).images
        if self._background == "fixed":
            self._images = [choose_one(rng, self._images)]
        self._crop_fraction = rng.uniform(0.2, 1)
        self._octaves = [
            (np.exp(rng.uniform(1, 5.2, 2)).astype(int).tolist(), rng.uniform(2, 18))
            for _ in range(3)
        ]
        self._colors = rng.uniform(30, 220, (2, 1)) + rng.normal(0, 20, (2, 3))
        self._frequency = rng.uniform(0.2, 1.5) * (rng.random() < 0.3)
        self._density = choose_one(rng, [0, 0, 0, 0, 0.4, 1.2, 3])
        self._max_overlap = choose_one(rng, [0.1, 0.25, 0.45])
        largest = 70 if self._density else 170
        self._object_size = np.exp(rng.uniform(np.log(18), np.log(largest)))
        self._has_shadows = rng.random() < 0.3
        self._styles = [sample_style(rng, domains, self._object_size)]
        while len(self._styles) < CLASS_COUNT:
            style = sample_style(rng, domains, self._object_size)
            if rng.random() < 0.35:
                name = choose_one(rng, ["shape", "fill", "softness", "log_aspect"])
                changes = {name: getattr(style, name)}
                object_size = self._styles[-1].size * choose_one(rng, [0.6, 1.5])
                style = replace(self._styles[-1], size=object_size, offset=style.offset, **changes)
            self._styles.append(style)
        self._frequencies = rng.dirichlet([0.4 if self._density else 2] * CLASS_COUNT)
        self.classes = np.argsort(-self._frequencies)

    def render(self, label: int, *, is_query: bool) -> Sample:
        """Render an image whose first box is, unless it fell outside, of class `label`."""
        rng, image = self._rng, self._render_background()
        capacity = image.shape[0] * image.shape[1] / self._object_size**2
        count = min(200, int(capacity * self._density * rng.uniform(0.5, 1.2)))
        count = max(count, int(rng.integers(1, 3 + min(6, int(capacity / 3)))))
        labels = [label, *rng.choice(CLASS_COUNT, count - 1, p=self._frequencies)]
        boxes, drawn_labels = np.zeros((0, 4), np.float32), []
        for index in labels:
            if (drawn := self._draw_object(image, self._styles[index], boxes)) is not None:
                boxes = np.vstack([boxes, drawn[0]])
                drawn_labels.append(index if drawn[1] > 0.4 else IGNORED)
        blurred = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.3, 0.9))
        pixels = blurred.clip(0, 255).astype(np.uint8)
        return Sample(pixels, boxes, np.array(drawn_labels, np.int64))

    def _render_background(self) -> Floats:
        rng, size = self._rng, self._size
        if self._background in ("fixed", "domain"):
            return crop_randomly(rng, choose_one(rng, self._images), self._crop_fraction, size)
        field = np.sum(
            [scale * sample_noise(rng, cells, size) for cells, scale in self._octaves], 0
        )
        image = np.zeros((size[1], size[0], 3), np.float32) + self._colors[0].astype(np.float32)
        if self._background == "lines":
            color, thickness = self._colors[1].tolist(), int(3 + 30 * self._crop_fraction**2)
            for _ in range(rng.integers(5, 25)):
                start, angle = rng.uniform(0, size), np.pi / 4 * rng.integers(8)
                end = start + rng.uniform(0, 300) * np.array([np.cos(angle), np.sin(angle)])
                ends = start.astype(int).tolist(), end.astype(int).tolist()
                cv2.line(image, *ends, color, thickness)
                cv2.circle(image, ends[1], thickness, color, int(choose_one(rng, [-1, 3])))
            field = field / 4
        waves = [np.sin(np.arange(side, dtype=np.float32) * self._frequency) for side in size]
        image += (field + 10 * (waves[0] + waves[1][:, None]))[..., None]
        return image

    def _draw_object(
        self, image: Floats, style: ObjectStyle, others: Floats
    ) -> tuple[Floats, float] | None:
        """Draw in place. Return the box and its visible fraction, or None if there is no room."""
        rng = self._rng
        size = float(
            np.clip(style.size * np.exp(rng.normal(0, style.size_std)), 10, min(self._size))
        )
        aspect = np.clip(style.log_aspect + rng.normal(0, style.size_std), -1.6, 4)
        angle = style.angle + rng.uniform(-1, 1) * style.angle_range
        linear = cv2.getRotationMatrix2D((0, 0), angle, size / STAMP)[:, :2]
        linear = linear * np.exp([aspect / 2, -aspect / 2])
        extent = (np.abs(linear).sum(1) * STAMP + 8).astype(int)
        center = rng.uniform(0.2 * size, np.subtract(self._size, 0.2 * size))
        if (np.abs(others[:, :2] + others[:, 2:] - 2 * center) < 0.9 * size).all(1).any():
            return None
        origin = (center - extent / 2).astype(int)
        matrix = np.column_stack([linear, extent / 2 - linear @ [STAMP / 2, STAMP / 2]])
        mask_rng = rng if style.mask_seed is None else np.random.default_rng(style.mask_seed)
        mask = cv2.warpAffine(draw_mask(mask_rng, style.shape), matrix, extent.tolist())
        low, high = origin.clip(0), np.minimum(origin + extent, self._size)
        total = mask.sum()
        start, stop = low - origin, high - origin
        mask = mask[start[1] : stop[1], start[0] : stop[0]]
        left, top, width, height = cv2.boundingRect((mask > 0.3).astype(np.uint8))
        box = np.array([left, top, left + width, top + height]) + np.tile(low, 2)
        box = box + style.margin * (width + height) / 4 * np.array([-1, -1, 1, 1])
        box = box.clip(0, self._size * 2).astype(np.float32)
        shared = np.minimum(others[:, 2:], box[2:]) - np.maximum(others[:, :2], box[:2])
        smaller = np.minimum(width * height, (others[:, 2:] - others[:, :2]).prod(1))
        if min(width, height) < 3 or (shared.clip(0).prod(1) > self._max_overlap * smaller).any():
            return None
        region = image[low[1] : high[1], low[0] : high[0]]
        matrix[:, 2] -= start
        fill = self._render_fill(region, style, matrix)
        if self._has_shadows:
            region *= 1 - 0.7 * cv2.blur(mask, (int(size / 5) + 2,) * 2)[..., None]
        alpha = cv2.GaussianBlur(mask, (0, 0), 0.5 + style.softness * min(size, 100))
        region += style.opacity * alpha[..., None] * (fill - region)
        return box, float(mask.sum() / max(total, 1))

    def _render_fill(
        self, region: Floats, style: ObjectStyle, matrix: NDArray[np.float64]
    ) -> Floats:
        rng, size = self._rng, (region.shape[1], region.shape[0])
        fill: NDArray[np.number]
        match style.fill:
            case "offset":
                fill = region + style.offset * rng.uniform(0.6, 1.3)
            case "solid":
                color = self._colors[int(style.offset[0] > 0)]
                color = color if self._background == "lines" else style.color + rng.normal(0, 10, 3)
                fill = color + 12 * sample_noise(rng, (4, 4), size)[..., None]
            case "noise":
                cells = size[1] // 3 + 2, size[0] // 3 + 2
                fill = region + 0.6 * style.offset * sample_noise(rng, cells, size)[..., None]
            case "blur":
                fill = cv2.blur(region, (9, 9)) + style.offset / 2
            case _:
                stamp = choose_one(rng, style.examples)
                if style.fill == "texture":
                    corner = rng.integers(len(style.texture) - STAMP, size=2)
                    stamp = style.texture[corner[0] :, corner[1] :][:STAMP, :STAMP]
                fill = cv2.warpAffine(stamp, matrix, size, borderMode=cv2.BORDER_REFLECT)
                fill = fill * rng.uniform(0.75, 1.25)
        return fill.astype(np.float32)
