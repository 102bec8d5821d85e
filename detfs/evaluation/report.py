"""A self-contained HTML report of a detector's errors and their causes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detfs.bundle.replay_buffer import compute_round_robin_order
from detfs.data.class_names import match_classes
from detfs.data.fingerprints import DuplicateType
from detfs.data.images import get_image_geometry
from detfs.evaluation.error_analysis import (
    BACKGROUND,
    CAUSES,
    MISSING,
    DetectionErrors,
    Embeddings,
    ErrorAnalysisData,
    attribute_errors,
    compute_confusion_matrix,
)
from detfs.evaluation.metrics import Metrics
from detfs.evaluation.report_graphics import build_tsne_plot, format_curve_points, render_thumbnail
from detfs.files import write_output
from detfs.metrics.matching import BoxTable, Matches
from detfs.structures import Dataset

GALLERY_SIZE = 12
MAX_CURVES = 24
MAX_CONFUSION_CLASSES = 16
MAX_PLOT_POINTS = 1000


@dataclass(frozen=True)
class Report:
    ground_truth: Dataset
    metrics: Metrics
    thresholds: Mapping[str, float]
    matches: Matches
    errors: DetectionErrors
    analysis_data: ErrorAnalysisData | None  # None when evaluating a detections file
    duplicates: Mapping[int, DuplicateType] | None  # of training images; None if those are unknown

    def write(self, path: Path, *, force: bool = False) -> None:
        import jinja2

        template = (files("detfs.evaluation") / "report.html").read_text(encoding="utf-8")
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        html = environment.from_string(template).render(self._build_context())
        with write_output(path, "report", force=force) as temporary_path:
            temporary_path.write_text(html, encoding="utf-8", errors="replace")

    def _build_context(self) -> dict[str, Any]:
        errors, data = self.errors, self.analysis_data
        gt_causes = false_positive_causes = cause_rows = None
        if data is not None:
            gt_causes, false_positive_causes = attribute_errors(self.matches, errors, data)
            cause_rows = _summarize_causes(gt_causes, false_positive_causes)
        class_rows = self._build_class_rows()
        class_aps = [row.ap for row in self.metrics.per_class.values()]
        return {
            "origin": Path(self.ground_truth.origin).name,
            "image_count": len(self.ground_truth.images),
            "metrics": self.metrics,
            "class_ap": {"min": min(class_aps), "max": max(class_aps), "std": np.std(class_aps)},
            "classes": class_rows,
            "worst": self._summarize_worst_class(class_rows, gt_causes, false_positive_causes),
            "thresholds": self.thresholds,
            "max_curves": MAX_CURVES,
            "confusion": self._build_confusion_table(),
            "causes": cause_rows,
            "false_negative_count": int(errors.is_false_negative.sum()),
            "false_positive_count": len(errors.false_positives),
            "false_negative_cards": self._build_gallery(
                self.matches.ground_truth,
                self._rank_false_negatives(),
                errors.predicted_labels,
                gt_causes,
                data.gt_embeddings if data else None,
            ),
            "false_positive_cards": self._build_gallery(
                errors.false_positives,
                np.argsort(-errors.false_positives.scores, kind="stable"),
                errors.true_labels,
                false_positive_causes,
                data.false_positive_embeddings if data else None,
            ),
            "plot": self._build_embedding_plot(data) if data else None,
            "duplicates": [
                (self.ground_truth.images[image_index].name, duplicate_type.value)
                for image_index, duplicate_type in sorted((self.duplicates or {}).items())
            ],
            "has_training_fingerprints": self.duplicates is not None,
        }

    def _summarize_worst_class(
        self,
        class_rows: list[dict[str, Any]],
        gt_causes: NDArray[np.str_] | None,
        false_positive_causes: NDArray[np.str_] | None,
    ) -> dict[str, Any] | None:
        """Return the row and the main cause of the first of `class_rows` that has an error."""
        for row in class_rows:
            label = self.matches.classes.index(row["name"])
            is_miss = (self.matches.ground_truth.labels == label) & self.errors.is_false_negative
            is_false_positive = self.errors.false_positives.labels == label
            if not (is_miss.any() or is_false_positive.any()):
                continue
            cause = None
            if gt_causes is not None and false_positive_causes is not None:
                causes = gt_causes[is_miss], false_positive_causes[is_false_positive]
                cause = _summarize_causes(*causes)[0]
            return row | {"cause": cause}
        return None

    def _rank_false_negatives(self) -> NDArray[np.int64]:
        """Return their ground-truth rows, by ascending score and then by descending area."""
        ground_truth, rows = (
            self.matches.ground_truth,
            np.flatnonzero(self.errors.is_false_negative),
        )
        areas = (ground_truth.boxes[rows, 2:] - ground_truth.boxes[rows, :2]).prod(1)
        return rows[np.lexsort([-areas, ground_truth.scores[rows].round(2).clip(0)])]

    def _build_class_rows(self) -> list[dict[str, Any]]:
        """Return one row per class, by ascending AP."""
        curves, class_metrics = self.matches.compute_curves(), list(self.metrics.per_class.values())
        indices = match_classes(list(curves), list(self.metrics.per_class))
        rows: list[dict[str, Any]] = [
            {
                "name": name,
                "metrics": class_metrics[index or 0],
                "threshold": self.thresholds.get(name),
                "points": format_curve_points(curve),
            }
            for (name, curve), index in zip(curves.items(), indices, strict=True)
        ]
        return sorted(rows, key=lambda row: row["metrics"].ap)

    def _build_confusion_table(self) -> dict[str, Any]:
        counts = compute_confusion_matrix(self.matches, self.errors)
        error_counts = (counts.sum(0) + counts.sum(1) - 2 * counts.diagonal())[:-1]
        present = np.flatnonzero(error_counts + counts.diagonal()[:-1])
        order = np.argsort(-error_counts[present], kind="stable")
        worst_labels = present[order[:MAX_CONFUSION_CLASSES]].tolist()
        labels = [*sorted(worst_labels), BACKGROUND]
        fractions = counts / counts.sum(1, keepdims=True).clip(1)
        return {
            "names": [self.matches.classes[label] for label in labels[:-1]],
            "rows": [
                [(counts[row, column], fractions[row, column]) for column in labels]
                for row in labels
            ],
            "omitted_count": len(present) - len(labels) + 1,
        }

    def _build_gallery(
        self,
        table: BoxTable,
        ranked_rows: NDArray[np.int64],
        confused_labels: NDArray[np.int64],
        causes: NDArray[np.str_] | None,
        embeddings: Embeddings | None,
    ) -> list[dict[str, Any]]:
        """Return cards for the first `ranked_rows` of `table`, round-robin over the classes."""
        names, data, cards = self.matches.classes, self.analysis_data, []
        order = compute_round_robin_order(names[label] for label in table.labels[ranked_rows])
        for row in ranked_rows[order[:GALLERY_SIZE]]:
            image, confused_label = (
                self.ground_truth.images[table.image_indices[row]],
                confused_labels[row],
            )
            has_pixels = get_image_geometry(image) is not None
            card = {
                "file_name": image.name,
                "thumbnail": render_thumbnail(image, table.boxes[row]) if has_pixels else None,
                "name": names[table.labels[row]],
                "confused_with": None if confused_label == BACKGROUND else names[confused_label],
                "score": float(table.scores[row]),
                "cause": None if causes is None else causes[row],
                "support": None,
            }
            if data and data.support_embeddings is not None and embeddings is not None:
                crop = data.supports[(data.support_embeddings @ embeddings[row]).argmax()]
                thumbnail = render_thumbnail(crop.to_labeled_image(0), crop.boxes[0])
                card["support"] = crop.name, thumbnail
            cards.append(card)
        return cards

    def _build_embedding_plot(self, data: ErrorAnalysisData) -> dict[str, Any] | None:
        names = [self.matches.classes[label] for label in self.matches.ground_truth.labels]
        rows = compute_round_robin_order(names)[:MAX_PLOT_POINTS]
        is_missed = self.errors.is_false_negative
        points = [(names[row], "missed" if is_missed[row] else "detected") for row in rows]
        points += [(crop.name, "support") for crop in data.supports]
        embeddings = data.gt_embeddings[rows]
        if data.support_embeddings is not None:
            embeddings = np.concatenate([embeddings, data.support_embeddings])
        return build_tsne_plot(embeddings, points)


def _summarize_causes(
    gt_causes: NDArray[np.str_], false_positive_causes: NDArray[np.str_]
) -> list[dict[str, Any]]:
    """Return each cause's error counts and fraction of all errors, by descending frequency."""
    false_negatives = Counter(gt_causes[gt_causes != ""].tolist())
    false_positives = Counter(false_positive_causes.tolist())
    totals = false_negatives + false_positives
    return [
        {
            "name": cause,
            "false_negatives": false_negatives[cause],
            "false_positives": false_positives[cause],
            "fraction": totals[cause] / (totals.total() or 1),
        }
        for cause in sorted(CAUSES, key=lambda cause: -totals[cause])
        if totals[cause] or cause != MISSING
    ]
