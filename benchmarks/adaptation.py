"""AP50 before and after domain adaptation to eight images, for each shift or each loss term.

A SHIFT is `night` or `real` (the night and fog protocols), `none`, or a simulated shift of VOC such
as `fog:3`. `sequence` adapts one model to each of `--shifts` in turn, and scores all of them.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path

from protocols import Protocol, build_parser, cache_features, evaluate_detector
from tables import Table

from detfs import Detector, shift_dataset
from detfs.data.sampling import exclude_classes
from detfs.structures import Dataset

REAL_PROTOCOLS = {"night": "night", "real": "fog"}
SCORES = ("unadapted", "target", "source")
SHIFTS = ("night", "real", "fog:3", "dark:2", "rain:3", "snow:3", "none")
TARGET_POOL_SIZE = 200  # VOC training images that are shifted, and so excluded from the source
LOSS_WEIGHTS = ("target_weight", "image_weight", "instance_weight", "regularisation")
# The loss terms that each variant enables. All of them disable the enhancer and rendering.
VARIANTS = {
    "fine-tuning": ["target_weight"],
    "split-pooling": ["image_weight"],
    "instance": ["instance_weight"],
    "both": ["image_weight", "instance_weight"],
    "all-terms": list(LOSS_WEIGHTS),
    "unsupervised": ["image_weight", "regularisation"],
}
# The default preset has adversarial weights of 0, so its variants need explicit ones.
FROZEN_OVERRIDES = ("adapt.effort=0.3", "adapt.image_weight=0.3", "adapt.instance_weight=0.3")


def get_variant_overrides(variant: str) -> list[str]:
    disabled = [f"adapt.{weight}=0" for weight in LOSS_WEIGHTS if weight not in VARIANTS[variant]]
    labels = f"adapt.labels={variant != 'unsupervised'}"
    return ["adapt.restorer=false", "adapt.render=false", labels, *disabled]


@dataclass
class Experiment:
    """One source model and one shift. Datasets are restricted to the model's classes."""

    shift: str
    arguments: argparse.Namespace
    preset: str = "default"

    @cached_property
    def model_path(self) -> Path:
        if self.arguments.model:
            return self.arguments.model
        if self.shift != "night":
            case = "voc07" if self.preset == "default" else "voc07_split1"
            return Protocol.from_case(case, self.arguments).ensure_base_model(self.preset)
        path = self.arguments.work / "day.safetensors"
        if not path.exists():
            detector = Detector.pretrained()
            detector.learn(self._protocol.read_labels("day_train"), complete=True)
            detector.save(path)
        return path

    @cached_property
    def source_detector(self) -> Detector:
        return Detector.load(self.model_path)

    @cached_property
    def source_test_set(self) -> Dataset:
        dataset = self._read_real("day_val") if self.shift == "night" else self._read_voc("val")
        return replace(dataset, images=dataset.images[: self.arguments.scored])

    @cached_property
    def target_test_set(self) -> Dataset:
        if self.shift not in REAL_PROTOCOLS:
            return self._shift(self.source_test_set)
        dataset = self._read_real("val")
        return replace(dataset, images=dataset.images[: self.arguments.scored])

    def load_detector(self, overrides: Sequence[str]) -> Detector:
        return Detector.load(self.model_path, overrides=overrides)

    def adapt_detector(self, detector: Detector, seed: int, image_count: int = 8) -> None:
        source = self._read_real("day_train") if self.shift == "night" else self._read_voc("train")
        if self.shift in REAL_PROTOCOLS:
            detector.adapt(self._read_real(f"8images_seed{seed}"), source=source, seed=seed)
        else:
            target = self._shift(replace(source, images=source.images[:TARGET_POOL_SIZE]))
            source = replace(source, images=source.images[TARGET_POOL_SIZE:])
            detector.adapt(target, source=source, pictures=image_count, boxes=3, seed=seed)

    def score_target(self, detector: Detector, column: str) -> dict[str, float]:
        """The AP50 under `column`. Night has few people, so its cars have a second column."""
        metrics = evaluate_detector(detector, self.target_test_set)
        if self.shift == "night":
            return {column: metrics.ap50, f"{column}, cars": metrics.per_class["car"].ap50}
        return {column: metrics.ap50}

    def score_source(self, detector: Detector, column: str) -> dict[str, float]:
        return {column: evaluate_detector(detector, self.source_test_set).ap50}

    @property
    def _protocol(self) -> Protocol:
        return Protocol.from_case(REAL_PROTOCOLS[self.shift], self.arguments)

    def _shift(self, dataset: Dataset) -> Dataset:
        return dataset if self.shift == "none" else shift_dataset(dataset, self.shift)

    def _read_voc(self, split: str) -> Dataset:
        return self._drop_unknown(Protocol.from_case("voc07", self.arguments).read_split(split))

    def _read_real(self, stem: str) -> Dataset:
        return self._drop_unknown(self._protocol.read_labels(stem))

    def _drop_unknown(self, dataset: Dataset) -> Dataset:
        return exclude_classes(dataset, set(dataset.classes) - set(self.source_detector.classes))


def measure_shifts(arguments: argparse.Namespace) -> Table:
    table, scores = Table("AP50"), arguments.scores
    for shift in arguments.shifts:
        experiment, row, before = Experiment(shift, arguments), f"`{shift}`", {}
        if "unadapted" in scores:
            before = experiment.score_target(experiment.source_detector, "Unadapted")
            if "source" in scores:
                before |= experiment.score_source(experiment.source_detector, "Source before")
            table.add(row, before)
        adapted_ap50, seconds = [], []
        for seed in arguments.seeds:
            detector, start = experiment.load_detector(arguments.set), time.perf_counter()
            experiment.adapt_detector(detector, seed)
            seconds.append(time.perf_counter() - start)
            if "target" in scores:
                table.add(row, cells := experiment.score_target(detector, "Adapted"))
                adapted_ap50.append(cells["Adapted"])
            if "source" in scores:
                table.add(row, experiment.score_source(detector, "Source after"))
            table.add(row, {"Max seconds": f"{max(seconds):.0f}"})
        if shift not in REAL_PROTOCOLS and adapted_ap50 and "Source before" in before:
            gain = statistics.mean(adapted_ap50) - before["Unadapted"]
            if (loss := before["Source before"] - before["Unadapted"]) > 0:
                table.add(row, {"Loss recovered": f"{gain / loss:.0%}"})
    return table


def measure_sequence(arguments: argparse.Namespace) -> Table:
    table = Table("AP50 after adapting to")
    experiments = [Experiment(shift, arguments) for shift in arguments.shifts]
    if len({experiment.model_path for experiment in experiments}) > 1:
        raise SystemExit("The --shifts of `sequence` need one source model. Omit `night`.")
    for seed in arguments.seeds:
        detector = experiments[0].load_detector(arguments.set)
        for count, experiment in enumerate(experiments, start=1):
            experiment.adapt_detector(detector, seed)
            row = ", then ".join(f"`{shift}`" for shift in arguments.shifts[:count])
            for scored in experiments[:count]:
                table.add(row, scored.score_target(detector, f"`{scored.shift}`"))
    return table


def measure_terms(arguments: argparse.Namespace) -> Table:
    table = Table("AP50")
    for preset in arguments.presets:
        shift, variant_base = ("real", FROZEN_OVERRIDES) if preset == "default" else ("fog:3", ())
        experiment, column = Experiment(shift, arguments, preset), f"`{preset}` preset, `{shift}`"
        if "unadapted" in arguments.scores:
            table.add("Source only", experiment.score_target(experiment.source_detector, column))
        for variant, seed in product(arguments.variants, arguments.seeds):
            overrides = list(arguments.set)
            if variant != "default":
                overrides = [*variant_base, *overrides, *get_variant_overrides(variant)]
            detector = experiment.load_detector(overrides)
            experiment.adapt_detector(detector, seed, 64 if variant == "unsupervised" else 8)
            table.add(f"`{variant}`", experiment.score_target(detector, column))
    return table


def prepare_models(arguments: argparse.Namespace) -> str:
    return "\n".join({str(Experiment(shift, arguments).model_path) for shift in arguments.shifts})


def main() -> None:
    tables = {
        "shifts": measure_shifts,
        "sequence": measure_sequence,
        "terms": measure_terms,
        "models": prepare_models,
    }
    variants, presets = [*VARIANTS, "default"], ["default", "paper"]
    parser = build_parser(__doc__, tables=tables)
    parser.add_argument("--model", type=Path, help="default: train one on the shift's source")
    parser.add_argument("--shifts", nargs="+", default=SHIFTS, metavar="SHIFT")
    parser.add_argument("--scores", nargs="+", choices=SCORES, default=SCORES)
    parser.add_argument(
        "--presets", nargs="+", choices=presets, default=presets, help="for `terms`"
    )
    parser.add_argument(
        "--variants", nargs="+", choices=variants, default=variants, help="for `terms`"
    )
    parser.add_argument(
        "--scored",
        type=int,
        default=300,
        metavar="N",
        help="score the first N images of a test set",
    )
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    with cache_features(arguments.work):
        print(tables[arguments.table](arguments))


if __name__ == "__main__":
    main()
