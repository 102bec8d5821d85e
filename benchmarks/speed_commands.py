"""The commands that `speed.py` times, each on a small and a large input."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from speed_inputs import Inputs
from torchvision_baselines import BASELINES

from detfs import Detector
from detfs.data.images import load_image, save_image
from detfs.data.resizing import resize_image

REPOSITORY_DIRECTORY = Path(__file__).parents[1]
SMALL_IMAGE_COUNT, LARGE_IMAGE_COUNT = IMAGE_COUNTS = 20, 200
STUDENT_STEPS = 50

type Command = tuple[str, Sequence[object]]  # a row name, and the arguments of `python`


def build_detfs_command(*arguments: object) -> list[object]:
    return ["-m", "detfs", *arguments]


def build_script_command(code: str, *paths: Path) -> list[object]:
    return ["-c", f"from sys import argv; from detfs import Detector; {code}", *paths]


def iter_baseline_commands(inputs: Inputs, mode: str, count: int) -> Iterator[Command]:
    script = REPOSITORY_DIRECTORY / "benchmarks/torchvision_baselines.py"
    for name in BASELINES:
        yield f"{name}: {mode}, {count}", [script, name, mode, *inputs.get_image_paths(count)]


def iter_predict_commands(inputs: Inputs) -> Iterator[Command]:
    model_path, (first_path,) = inputs.novel_model_path, inputs.get_image_paths(1)
    predict = build_detfs_command(
        "predict", "--model", model_path, "--out", inputs.directory / "detections.json"
    )
    for count in (1, *IMAGE_COUNTS):
        yield f"predict, {count}", [*predict, *inputs.get_image_paths(count)]
    for count in IMAGE_COUNTS:
        yield f"predict, {count} frames of 720p", [*predict, inputs.write_video(count)]
    large_path = inputs.directory / "large.jpg"
    save_image(resize_image(load_image(first_path), (4000, 3000)), large_path)
    yield "predict, 12 megapixels", [*predict, large_path]
    code = "Detector.load(argv[1]).predict(argv[2])"
    yield "Python: predict, 1", build_script_command(code, model_path, first_path)
    yield from iter_baseline_commands(inputs, "predict", 1)
    yield from iter_baseline_commands(inputs, "predict", SMALL_IMAGE_COUNT)


def iter_eval_commands(inputs: Inputs) -> Iterator[Command]:
    model_path = inputs.novel_model_path
    for count in IMAGE_COUNTS:
        command = build_detfs_command("eval", inputs.write_labels(count), "--model", model_path)
        yield f"eval, {count}", command
    labels_path = inputs.write_labels(SMALL_IMAGE_COUNT)
    code = "Detector.load(argv[1]).evaluate(argv[2])"
    yield f"Python: eval, {SMALL_IMAGE_COUNT}", build_script_command(code, model_path, labels_path)
    paths = {"data": labels_path, "model": model_path, "hydra.run.dir": inputs.directory / "hydra"}
    overrides = [f"{key}='{path}'" for key, path in paths.items()]
    script = REPOSITORY_DIRECTORY / "tools/eval_net.py"
    yield f"tools: eval, {SMALL_IMAGE_COUNT}", [script, *overrides]


def iter_learn_commands(inputs: Inputs) -> Iterator[Command]:
    neudet = replace(inputs.protocol, name="neudet")
    supports_path, image_directory = neudet.get_labels_path("10shot_seed0"), neudet.image_directory
    learn = build_detfs_command("learn", "--out", inputs.directory / "learned")
    for options in (["--no-finetune"], []):
        name = " ".join(["learn", *options])
        yield f"{name}, 60 boxes", [*learn, *options, supports_path, "--images", image_directory]
        yield f"{name}, 240", [*learn, *options, image_directory, "--split", "train"]
    code = "Detector.pretrained().learn(argv[1], images=argv[2], finetune=False)"
    command = build_script_command(code, supports_path, image_directory)
    yield "Python: learn --no-finetune, 60 boxes", command


def iter_train_commands(inputs: Inputs) -> Iterator[Command]:
    train = build_detfs_command("train", "--out", inputs.directory / "trained")
    commands = {f"train, {count}": [*train, inputs.write_labels(count)] for count in IMAGE_COUNTS}
    commands[f"Python: train, {SMALL_IMAGE_COUNT}"] = build_script_command(
        "Detector.train(argv[1])", inputs.write_labels(SMALL_IMAGE_COUNT)
    )
    for command in commands.items():
        os.environ["DETFS_CACHE"] = tempfile.mkdtemp(dir=inputs.directory)  # an empty cache
        yield command
    yield from iter_baseline_commands(inputs, "train", SMALL_IMAGE_COUNT // 4)


def iter_adapt_commands(inputs: Inputs) -> Iterator[Command]:
    fog, voc_directory = replace(inputs.protocol, name="fog"), inputs.protocol.image_directory
    detector, model_path = Detector.pretrained(), inputs.directory / "voc.safetensors"
    detector.learn(voc_directory, shots=3, finetune=False)
    detector.save(model_path)
    override, target_path = "adapt.effort=0.25", fog.get_labels_path("8images_seed0")
    adapt = build_detfs_command("adapt", "--model", model_path, "--source", voc_directory)
    adapt += ["--images", fog.image_directory, "--out", inputs.directory / "adapted"]
    adapt += ["--set", override]
    yield "adapt, 8", [*adapt, target_path]
    yield "adapt, 120", [*adapt, fog.get_labels_path("val")]  # timed only, never scored
    code = f"Detector.load(argv[1], overrides=['{override}'])"
    code += ".adapt(argv[2], images=argv[3], source=argv[4])"
    paths = model_path, target_path, fog.image_directory, voc_directory
    yield "Python: adapt, 8", build_script_command(code, *paths)


def iter_model_commands(inputs: Inputs) -> Iterator[Command]:
    """The other commands that pass every image through the backbone."""
    supports = inputs.protocol.get_labels_path("10shot_seed0")
    model = ["--model", inputs.novel_model_path]
    for count in IMAGE_COUNTS:
        labels_path, images = inputs.write_labels(count), inputs.copy_images(count)
        classifier = ["--support", supports, "--images", inputs.protocol.image_directory]
        commands: dict[str, tuple[str, Sequence[object]]] = {
            "calibrate": (".safetensors", [labels_path, *model]),
            "label": ("", [images, *model]),
            "suggest": (".json", [images, *model, "--count", 5]),
            "classify": (".csv", [images, *classifier]),
            "distill": (".safetensors", [images, *model, "--steps", STUDENT_STEPS]),
        }
        for name, (suffix, arguments) in commands.items():
            output_path = inputs.directory / f"{name}{count}{suffix}"
            yield f"{name}, {count}", build_detfs_command(name, *arguments, "--out", output_path)


def iter_other_commands(inputs: Inputs) -> Iterator[Command]:
    yield "--help", build_detfs_command("--help")
    for name in ("info", "classes"):
        yield name, build_detfs_command(name, "--model", inputs.novel_model_path)
    options = "--model", inputs.novel_model_path, "--out", inputs.directory / "model.onnx"
    yield "export", build_detfs_command("export", *options)
    for count in IMAGE_COUNTS:
        labels_path, output_path = inputs.write_labels(count), inputs.directory / f"c{count}.json"
        yield f"inspect, {count}", build_detfs_command("inspect", labels_path)
        yield f"convert, {count}", build_detfs_command("convert", labels_path, "--out", output_path)


PARTS = {
    "predict": iter_predict_commands,
    "eval": iter_eval_commands,
    "learn": iter_learn_commands,
    "train": iter_train_commands,
    "adapt": iter_adapt_commands,
    "model": iter_model_commands,
    "other": iter_other_commands,
}
