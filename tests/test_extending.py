"""The user's own components, loss weights and preset files, with the examples in examples/."""

import json
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from detfs import Classifier, Detector
from detfs.bundle.model import build_model
from detfs.cli.main import main
from detfs.config import compose_settings
from detfs.errors import ConfigError, ModelError
from detfs.io.dataset_writer import write_dataset
from detfs.modeling.faster_rcnn import TrainingOutput
from detfs.training.losses import compute_weighted_losses

ROOT = Path(__file__).parents[1]
EXAMPLE_PRESET = ROOT / "examples" / "custom_preset.yaml"
FILTER_BANK = "components.backbone._target_=custom_backbone.FilterBank"
CONV_HEAD = "components.head._target_=custom_head.ConvHead"
SMALL_NETWORK = ["network.neck_width=16", "network.map_channels=8", "network.head_width=16"]
SHORT_TRAINING = ["train.tokens=48", "train.epochs=1", "precision=fp32"]
SHORT_LEARNING = ["learn.tokens=48", "learn.effort=0.005", "precision=fp32"]


@pytest.fixture(autouse=True)
def examples_on_path(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def custom_model(tmp_path_factory, make_dataset):
    """A model file with the example head, loss and backbone."""
    path = tmp_path_factory.mktemp("custom") / "model.safetensors"
    overrides = [FILTER_BANK, *SMALL_NETWORK, *SHORT_TRAINING]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        Detector.train(make_dataset(2), preset=EXAMPLE_PRESET, overrides=overrides).save(path)
    return path


def edit_metadata(source, edit):
    with safe_open(source, "pt") as file:
        metadata = json.loads(file.metadata()["detfs"])
    edit(metadata)
    save_file(load_file(source), "edited.safetensors", {"detfs": json.dumps(metadata)})
    return "edited.safetensors"


def to_set_options(overrides):
    return [text for override in overrides for text in ("--set", override)]


def test_documented_commands_exit_with_status_zero(tiny_model, tiny_overrides, make_dataset):
    for seed, directory in enumerate(("base_classes", "defects", "held_out", "photos")):
        write_dataset(make_dataset(1, seed), Path(directory), "voc")
    Path("examples").symlink_to(ROOT / "examples")
    text = (ROOT / "docs" / "extending.md").read_text().partition("## Your own head")[2]
    commands = [shlex.split(line) for line in re.findall(r"^ +detfs (.*)", text, re.M)]

    for arguments in commands:
        overrides = {"train": [*tiny_overrides, *SHORT_TRAINING], "learn": SHORT_LEARNING}
        options = to_set_options(overrides.get(arguments[0], []))
        if arguments[0] == "learn" and "--model" not in arguments:
            options += ["--model", str(tiny_model), "--only-new"]
        assert main(arguments + options) == 0, arguments

    assert len(commands) >= 8 and list(Path("base.safetensors.logs").glob("eval*/events.*"))


def test_load_restores_components_from_passed_classes(custom_model, make_dataset):
    from custom_backbone import FilterBank
    from custom_head import ConvHead

    class LocalHead(ConvHead):
        pass

    pixels = make_dataset(1).images[0].source
    by_name = Detector.load(custom_model, overrides=[CONV_HEAD, FILTER_BANK])
    by_class = Detector.load(custom_model, components={"head": LocalHead, "backbone": FilterBank})

    expected, actual = (model.predict(pixels, threshold=0) for model in (by_name, by_class))
    assert len(expected) and np.array_equal(actual.scores, expected.scores)  # without dropout
    assert by_class.info()["components"]["head"]["depth"] == 2
    assert by_class.model.settings.loss.margin_weight == 0.5
    assert by_class.model.settings.preset == "custom_preset.yaml"


def test_train_with_dropout_head_depends_only_on_seed(custom_model, make_dataset):
    torch.manual_seed(123)
    overrides = [FILTER_BANK, *SMALL_NETWORK, *SHORT_TRAINING]

    Detector.train(make_dataset(2), preset=EXAMPLE_PRESET, overrides=overrides).save("again")

    torch.testing.assert_close(load_file("again"), load_file(custom_model), rtol=0, atol=0)


@pytest.mark.parametrize("model_class", [Detector, Classifier])
def test_load_imports_nothing_that_file_names(model_class, custom_model, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("named_module.py").write_text("Head = None")
    Path("named.yaml").write_text("components: {head: {_target_: named_module.Head}}")

    def name_module(metadata):
        metadata["preset"] = "named.yaml"
        metadata["settings"]["components"]["head"]["_target_"] = "named_module.Head"

    with pytest.raises(ConfigError, match=r"--set components.head._target_"):
        model_class.load(edit_metadata(custom_model, name_module), overrides=[FILTER_BANK])
    assert "named_module" not in sys.modules


def test_model_stores_no_text_argument_and_requires_it_on_load(custom_model):
    from custom_head import ConvHead

    def create_head(*, weights="default.pt", **arguments):
        return ConvHead(**arguments)

    options = {"components": {"head": create_head}, "overrides": [FILTER_BANK]}
    overrides = [FILTER_BANK, "components.head.weights=/private/head.pt"]
    Detector.load(custom_model, **options | {"overrides": overrides}).save("saved")
    injected = edit_metadata(
        "saved", lambda m: m["settings"]["components"]["head"].update(weights="x")
    )

    assert b"/private" not in Path("saved").read_bytes()
    for path in ("saved", injected):
        with pytest.raises(ConfigError, match=r"components\.head\.weights"):
            Detector.load(path, **options)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("components.head.depth=1", "do not fit components.head"),
        ("components.backbone.orientations=4", "does not have the weights"),
    ],
)
def test_load_rejects_component_that_differs_from_trained_one(custom_model, override, message):
    with pytest.raises(ModelError, match=message):
        Detector.load(custom_model, overrides=[CONV_HEAD, FILTER_BANK, override])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["components.head._target_=absent.Head"], "PYTHONPATH"),
        (["components.head._target_=7"], "expected a name"),
        (["components.head.depth=2"], "no _target_"),
        ([CONV_HEAD, "components.head.dept=2"], "unexpected keyword argument 'dept'"),
        ([CONV_HEAD, "components.head.depth={_target_:os.getcwd}"], "cannot have a _target_"),
        (["components.head._target_=torch.nn.Identity"], r"to one of shape \(N, 256\)"),
        (["components.backbone._target_=torch.nn.Identity"], "list of feature maps"),
        (["components.loss._target_=torch.nn.PReLU"], "without trainable parameters"),
        (["backbone.trainable=true"], "is frozen"),
    ],
)
def test_build_model_rejects_invalid_component(overrides, message):
    with pytest.raises(ConfigError, match=message):
        build_model(compose_settings("default", overrides=[FILTER_BANK, *overrides]), device="cpu")


@pytest.mark.parametrize("override", [CONV_HEAD, "backbone.name=timm/convnext_tiny.fb_in22k"])
def test_pretrained_rejects_other_architecture_before_download(override, monkeypatch):
    monkeypatch.setenv("DETFS_BACKBONE", "absent")

    with pytest.raises(ConfigError, match=r"no shipped heads for .*`detfs train`"):
        Detector.pretrained(overrides=[override])


def test_compute_weighted_losses_weights_built_in_and_custom_terms():
    overrides = [FILTER_BANK, *SMALL_NETWORK, "loss.box_weight=2", "loss.custom_weight=3"]
    model = build_model(compose_settings("default", overrides=overrides), device="cpu")
    custom_terms = {"box": torch.tensor(10.0), "extra": torch.tensor(1.0)}
    model.settings.components.loss = {"_target_": lambda: lambda output: custom_terms}
    losses = dict.fromkeys(["box", "class", "auxiliary"], torch.tensor(1.0))

    weighted = compute_weighted_losses(replace(model), TrainingOutput(losses, [], *[None] * 3))

    assert weighted == {"box": 20, "class": 1, "auxiliary": 1, "extra": 3}


def test_custom_head_receives_channels_first_regions():
    def create_head(channels, width):
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())

    settings = compose_settings("default", overrides=[FILTER_BANK, "network.head_width=64"])
    settings.components.head = {"_target_": create_head}
    head = build_model(settings, device="cpu").network.box_head

    output = head(torch.arange(64.0).expand(1, 8, 8, 64), torch.tensor([[[14.0, 14, 42, 42]]]))

    torch.testing.assert_close(output.hidden[0, 0], torch.arange(64.0))


def test_preset_file_that_has_name_of_installed_preset_keeps_its_own_values():
    Path("fast.yaml").write_text("defaults: [fast]\npreset: fast\nlearn: {effort: 3}")

    settings = compose_settings("fast.yaml")

    assert (settings.preset, settings.learn.effort) == ("fast.yaml", 3)
    assert settings.learn.detail == compose_settings("fast").learn.detail


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read the preset file"),
        (b"learn: [", "Cannot read the preset file"),
        (b"\xff\xfe", "Cannot read the preset file"),
        (b"[" * 600 + b"]" * 600, "Cannot read the preset file"),
        (b"- 1", "must be a mapping"),
        (b"defaults: [mine]", "Invalid defaults"),
        (b"learn: {efort: 2}", "learn.efort"),
        (b"learn: 2", "learn"),
        (b"components: {head: custom_head.ConvHead}", "components.head"),
        (b"components: {neck: {}}", "components.neck"),
        (b"loss: {box_weight: -1}", "loss.box_weight"),
    ],
    ids=range(11),
)
def test_compose_settings_rejects_invalid_preset_file(content, message):
    if content is not None:
        Path("mine.yaml").write_bytes(content)

    with pytest.raises(ConfigError, match=message):
        compose_settings("mine.yaml")


def test_tool_takes_components_from_preset_file(run_tool, custom_model, make_dataset):
    write_dataset(make_dataset(1), Path("data"), "voc")

    output = run_tool(
        "eval_net", f"preset={EXAMPLE_PRESET}", FILTER_BANK, f"model={custom_model}", "data=data"
    )

    assert "all classes" in output and list(Path("outputs").rglob("eval,data=data*/events.*"))
