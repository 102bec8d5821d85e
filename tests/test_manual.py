"""The manual's commands, links and source paths."""

import math
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf

from detfs import Detector
from detfs.classification.samples import iter_crops
from detfs.cli import classifier_tools, hydra_tools, prompt_tools
from detfs.cli.main import build_parser, main
from detfs.cli.preset_files import get_preset
from detfs.config import compose_settings
from detfs.data.images import save_image
from detfs.io.dataset_writer import write_dataset

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "detfs"
CHANGELOG = ROOT / "CHANGELOG.md"
PAGES = [ROOT / "README.md", ROOT / "data" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FAST_OPTIONS = {
    "learn": ["--model", "tiny", "--only-new", "--set", "learn.effort=0.01"],
    "classify": ["--model", "tiny", "--set", "classify.side=56"],
    **{name: [] for name in ("predict", "eval", "calibrate", "classes", "suggest", "inspect")},
}
SOURCE_PATH = re.compile(r"(?<![\w/])(?:\w+/)+\w+\.py\b")
TOOL_SOURCES = [*PAGES, *sorted((ROOT / "configs").rglob("*.yaml"))]
TOOL_COMMAND = re.compile(r"^[ #]*(?:\w+=\S+ )*(?:python|torchrun .*?) tools/(\w+)\.py (.*)$", re.M)
TOOL_COMMANDS = list(
    dict.fromkeys(
        match for path in TOOL_SOURCES for match in TOOL_COMMAND.findall(path.read_text())
    )
)


def extract_commands(page):
    return [
        shlex.split(line)
        for line in re.findall(r"^ *(?:torchrun .* -m )?detfs (\w+ .*)$", page.read_text(), re.M)
        if not line.endswith(".")
    ]


def extract_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_parser_accepts_documented_commands(page):
    for arguments in extract_commands(page):
        assert build_parser().parse_args(arguments).run


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_relative_links_resolve_to_existing_files_and_headings(page):
    for relative_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), relative_path
        assert not anchor or anchor in extract_anchors(target)


def test_documented_source_paths_exist():
    paths = {path for page in PAGES for path in SOURCE_PATH.findall(page.read_text())}

    missing_paths = {
        path for path in paths if not (ROOT / path).exists() and not (PACKAGE / path).exists()
    }

    assert {"modeling/repmet.py", "benchmarks/accuracy.py"} <= paths
    assert missing_paths == set()


def test_architecture_page_lists_every_package():
    section = (ROOT / "docs" / "architecture.md").read_text().partition("\n## Packages")[2]

    documented_packages = set(re.findall(r"^\| `(\w+)/` \|", section, re.M))

    assert documented_packages == {path.parent.name for path in PACKAGE.glob("*/__init__.py")}


@pytest.mark.parametrize("name", ["../README", "inspecting", "incremental_learning", "classifying"])
def test_fast_documented_commands_exit_with_status_zero(
    name, tiny_model, make_dataset, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for seed, directory in enumerate(("defects", "held_out", "more")):
        write_dataset(make_dataset(2, seed), Path(directory), "voc")
    for index, image in enumerate(make_dataset(3, seed=3).images):
        save_image(image.source, Path("photos", f"{index}.jpg"))
        for label, crop in zip(image.labels, iter_crops(image, 56), strict=True):
            save_image(crop, Path("classes", str(label), f"{index}.jpg"))
    save_image(np.full((240, 320, 3), 140, np.uint8), Path("good", "0.jpg"))
    shutil.copy(tiny_model, "tiny")
    detector = Detector.load(tiny_model, overrides=["learn.tokens=100"])
    detector.learn("defects", only_new=True, finetune=False)
    detector.save("defects.safetensors")
    commands = extract_commands(ROOT / "docs" / f"{name}.md")

    fast_commands = [arguments for arguments in commands if arguments[0] in FAST_OPTIONS]
    for arguments in fast_commands:
        options = FAST_OPTIONS[arguments[0]]
        options = options[-2:] if "--model" in arguments else options  # only the `--set` option
        assert main(arguments + options) == 0, arguments
    assert fast_commands


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_quote_characters_that_zsh_expands(page):
    text = page.read_text()
    arguments = re.findall(r"^ *detfs \w+ (.*[^.\n])$", text, re.M)
    arguments += [line for _, line in TOOL_COMMAND.findall(text)]

    assert [
        line for line in arguments if re.search(r"[][*?$(){}<>]", remove_quoted_text(line))
    ] == []


def remove_quoted_text(line):
    return re.sub(r"'[^']*'|\"[^\"$]*\"", "", line)


@pytest.mark.filterwarnings("error:Callback")
@pytest.mark.parametrize(("name", "line"), TOOL_COMMANDS)
def test_tool_command_launches_every_job_with_valid_settings(run_tool, monkeypatch, name, line):
    configs = []

    def resolve_config(config):
        compose_settings(get_preset(config), overrides=hydra_tools.get_setting_overrides(config))
        configs.append(OmegaConf.to_container(config, resolve=True))

    modules = hydra_tools, classifier_tools, prompt_tools
    module = next(module for module in modules if hasattr(module, name))
    monkeypatch.setattr(module, name, resolve_config)
    arguments = shlex.split(line)
    Path("examples").symlink_to(ROOT / "examples")

    run_tool(name, *arguments)

    assert len(configs) == math.prod(text.count(",") + 1 for text in arguments if "[" not in text)


def test_introductory_tool_commands_run_in_sequence(run_tool, tiny_overrides, make_dataset):
    write_dataset(replace(make_dataset(2), classes=["car", "bird", "bus"]), Path("VOC2007"), "voc")
    for seed, (directory, image_count) in enumerate(
        {"defects": 10, "foggy": 1, "held_out": 1}.items()
    ):
        write_dataset(make_dataset(image_count, seed), Path(directory), "voc")
    fast_overrides = {
        "train_net": [*tiny_overrides, "train.epochs=1"],
        "finetune_novel": [
            "model=base.safetensors",
            "finetune=false",
            "only_new=true",
            "learn.tokens=100",
        ],
        "adapt_domain": ["adapt.effort=0.01"],
        "eval_net": [],
    }
    introduction = (ROOT / "docs" / "experiments.md").read_text().partition("\n## ")[0]

    outputs = [
        run_tool(name, *shlex.split(line), *fast_overrides[name])
        for name, line in TOOL_COMMAND.findall(introduction)
    ]

    model_names = {path.stem for path in Path().glob("*.safetensors") if "." not in path.stem}
    assert model_names == {"base", "1shot", "5shot", "10shot", "fog"}
    assert "AP50" in outputs[-1]
