import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from detfs import Detector, read_dataset
from detfs.adaptation.weather import WeatherShift
from detfs.cli.main import main
from detfs.errors import DatasetError
from detfs.io.dataset_writer import write_dataset

TOOLS = Path(__file__).parents[2] / "tools"


def run_command(*arguments):
    return main(list(map(str, arguments)))


def run_python(*arguments, cwd, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )


@pytest.fixture
def voc_directory(make_dataset, tmp_path):
    write_dataset(make_dataset(3), directory := tmp_path / "plates", "voc")
    return directory


def test_train_learn_predict_and_eval_chain_when_path_has_special_characters(
    tiny_overrides, voc_directory, tmp_path, capsys
):
    output_directory = tmp_path / "a b,c=[d] 钢's ${x}"
    base_path, updated_path, detections_path = (
        output_directory / "base",
        output_directory / "grown",
        output_directory / "detections.json",
    )
    settings = [argument for override in tiny_overrides for argument in ("--set", override)]

    assert (
        run_command(
            "train", voc_directory, "--exclude", "rust, dent", "--out", base_path, *settings
        )
        == 0
    )
    assert Detector.load(base_path).classes == ["scratch"]
    learn_options = ["--model", base_path, "--shots", 2, "--set", "learn.effort=0.02"]
    assert run_command("learn", voc_directory, "--out", updated_path, *learn_options) == 0
    assert (
        run_command(
            "predict",
            voc_directory,
            "--model",
            updated_path,
            "--out",
            detections_path,
            "--threshold",
            0,
        )
        == 0
    )
    capsys.readouterr()
    assert run_command("eval", voc_directory, "--detections", detections_path) == 0

    names = [category["name"] for category in json.loads(detections_path.read_text())["categories"]]
    assert names == ["scratch", "dent", "rust"]
    assert set(names) < set(capsys.readouterr().out.split())
    assert list(output_directory.glob("base.logs/**/events.*")) and list(
        output_directory.glob("grown.logs/**/events.*")
    )


@pytest.mark.parametrize("target", ["plates", "plates/JPEGImages"])
def test_adapt_accepts_labeled_or_unlabeled_target(
    tiny_model, voc_directory, tmp_path, capsys, target
):
    options = ["--source", voc_directory, "--shift", "fog:3", "--set", "adapt.effort=0.005"]

    assert (
        run_command(
            "adapt", tmp_path / target, "--model", tiny_model, "--out", tmp_path / "m", *options
        )
        == 0
    )

    assert Detector.load(tmp_path / "m").model.enhancer is not None
    assert ("found no labels" in capsys.readouterr().err) == (target != "plates")


def test_read_dataset_keeps_unlabeled_images_when_purpose_is_adapt(voc_directory):
    min(voc_directory.glob("Annotations/*")).unlink()

    counts = [
        len(read_dataset(voc_directory, purpose=purpose).images) for purpose in ("adapt", "train")
    ]

    assert counts == [3, 2]


def test_eval_lowers_ap50_under_simulated_shift(tiny_model, voc_directory, tmp_path):
    def compute_ap50(*options):
        assert (
            run_command(
                "eval", voc_directory, "--model", tiny_model, "--out", tmp_path / "s", *options
            )
            == 0
        )
        return json.loads((tmp_path / "s").read_text())["ap50"]

    assert compute_ap50("--shift", "dark:3") < compute_ap50() - 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("learn missing --out m", "missing"),
        ("learn empty --out m", "empty"),
        ("learn plates --out m --model tiny --shots 4", "too few boxes for 4 shots"),
        ("learn plates --out m --model notes.txt", "not a usable detfs model"),
        ("learn plates --out m --model absent", "no such model file"),
        ("learn plates --out m --model tiny --good empty", "no images"),
        ("learn plates --out m --preset huge", "no preset 'huge'"),
        ("learn plates --out m --model tiny --preset accurate", "has the preset 'default'"),
        ("learn plates --out m --model tiny --device tpu", "no device 'tpu'"),
        ("learn plates --out m --model tiny --seed -1", "Invalid setting seed"),
        ("learn plates --out notes.txt", "would be lost"),
        ("learn plates --out tiny --model tiny", "one of the inputs"),
        ("learn plates --out notes.txt/m", "notes.txt"),
        ("train plates --out m --exclude cat", "no class 'cat'"),
        ("train plates --out m --exclude rust,dent,scratch", "no boxes"),
        ("train plates --out m --set backbone.folder=empty", "model.safetensors"),
        ("train plates --out m --shift hail:1", "Invalid shift='hail:1'"),
        ("learn plates --out m --preset paper", "no shipped heads"),
        ("adapt empty --source plates --model tiny --out m", "empty: no images"),
        ("adapt plates --source empty --model tiny --out m", "empty: found no labels"),
        ("adapt plates --source plates --model tiny --out m --rename dent=pit", "pit"),
        ("adapt plates --source plates --model tiny --out tiny", "one of the inputs"),
        ("eval plates --detections notes.txt --shift fog:1", "requires --model"),
        ("demo --out plates", "is not empty"),
    ],
)
def test_command_prints_one_error_line_when_input_is_invalid(
    tiny_model, voc_directory, tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("notes.txt").write_text("some notes of mine")
    Path("tiny").write_bytes(tiny_model.read_bytes())

    assert run_command(*arguments.split()) == 1

    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("detfs: ") and message in line
    assert not Path("m").exists()
    assert Path("notes.txt").read_text() == "some notes of mine"


@pytest.mark.parametrize(
    ("command", "message", "expected_message"),
    [
        ("inspect d", "Pass `images` or `format`.", "Pass --images or --data-format."),
        ("convert d --out o", "Pass `format`.", "Pass --data-format."),
        ("eval d --model m", "Pass `fail_on` or `force=True`.", "Pass --fail-on or --force."),
        ("learn d --out o", "Omit `finetune=False`.", "Omit --no-finetune."),
        ("learn d --out o", "`data`, `shots=0`, images", "`data`, `shots=0`, images"),
        ("classes --model m", "Pass `images`.", "Pass `images`."),
    ],
)
def test_main_replaces_parameter_with_flag_when_command_has_that_option(
    monkeypatch, capsys, command, message, expected_message
):
    def log_and_raise(arguments):
        logging.getLogger("detfs.data").warning(message)
        raise DatasetError(message)

    monkeypatch.setattr(f"detfs.cli.{command.split()[0]}.run", log_and_raise)

    assert run_command(*command.split()) == 1
    assert capsys.readouterr().err == f"{expected_message}\ndetfs: {expected_message}\n"


def test_learn_names_support_image_when_it_is_unreadable(
    tiny_model, voc_directory, tmp_path, capsys
):
    (image_path := next(voc_directory.glob("JPEGImages/*"))).write_bytes(b"not an image")

    assert run_command("learn", voc_directory, "--model", tiny_model, "--out", tmp_path / "m") == 1
    assert image_path.name in capsys.readouterr().err


def test_demo_prints_one_error_line_when_backbone_download_fails(tmp_path):
    offline_environment = {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": str(tmp_path),
        "DETFS_BACKBONE": "",
    }

    process = run_python("-m", "detfs", "demo", cwd=tmp_path, **offline_environment)

    (line,) = process.stderr.splitlines()
    assert process.returncode == 1
    assert "could not be downloaded" in line and "DETFS_BACKBONE" in line


def test_build_parser_does_not_import_torch(tmp_path):
    script = "import sys, detfs.cli.main as m; m.build_parser(); sys.exit('torch' in sys.modules)"

    assert run_python("-c", script, cwd=tmp_path).returncode == 0


def test_predict_does_not_import_torchvision(tiny_model, tmp_path):
    Image.new("RGB", (64, 48)).save(tmp_path / "part.png")
    script = (
        "import sys; from detfs.cli.main import main; "
        "sys.exit(main(sys.argv[1:]) or 'torchvision' in sys.modules)"
    )
    arguments = ["part.png", "--model", tiny_model, "--out", "found.json", "--device", "cpu"]

    assert run_python("-c", script, "predict", *arguments, cwd=tmp_path).returncode == 0


def test_hydra_tools_sweep_and_report_errors_as_subprocesses(
    run_tool, tiny_overrides, voc_directory, tmp_path
):
    def run_tool_process(name, *arguments):
        return run_python(TOOLS / f"{name}.py", *arguments, "data=plates", cwd=tmp_path)

    run_tool("train_net", "data=plates", "out=base", "exclude=[rust]", *tiny_overrides)
    sweep = ["shots=1,2", "out=model${shots}", "model=base", "only_new=true", "learn.effort=0.01"]
    sweep.append("learn.tokens=100")
    assert (
        run_tool_process("finetune_novel", "--multirun", *sweep, "predict.threshold=0.7").returncode
        == 0
    )
    rejected_process = run_tool_process("eval_net")

    detector = Detector.load(tmp_path / "model2")
    assert detector.model.get_shot_counts() == [2, 2, 2]
    assert detector.threshold == 0.7
    assert "all classes" in run_tool("eval_net", "data=plates", "model=model2")
    assert (rejected_process.returncode, rejected_process.stderr) == (
        1,
        "detfs: Pass a value for model, e.g. model=PATH.\n",
    )
    assert list(tmp_path.glob("multirun/*/*/1/**/events.*"))


def write_cityscapes(root, split, dataset):
    """Write `dataset` in the Cityscapes layout, with its classes as car, person and bus."""
    for index, image in enumerate(dataset.images):
        objects = [
            {"label": ("car", "person", "bus")[label], "polygon": [box[:2], box[2:], box[::3]]}
            for label, box in zip(image.labels, image.boxes.tolist(), strict=True)
        ]
        stem = f"{split}/ulm/ulm_{index:06}_000019"
        labels_path = root / f"gtFine/{stem}_gtFine_polygons.json"
        clear_path = root / f"leftImg8bit/{stem}_leftImg8bit.png"
        foggy = root / f"leftImg8bit_foggy/{stem}_leftImg8bit_foggy_beta_0.02.png"
        for path in (labels_path, clear_path, foggy):
            path.parent.mkdir(parents=True, exist_ok=True)
        labels_path.write_text(json.dumps({"imgWidth": 320, "imgHeight": 240, "objects": objects}))
        Image.fromarray(image.source).save(clear_path)
        Image.fromarray(WeatherShift("fog", 2, 0)(image.source)).save(foggy)


def test_cityscapes_experiment_trains_adapts_and_evaluates(
    run_tool, tiny_resnet, make_dataset, tmp_path
):
    write_cityscapes(tmp_path / "data/cityscapes", "train", make_dataset(3))
    write_cityscapes(tmp_path / "data/cityscapes", "val", make_dataset(2, seed=1))
    options = ["+experiment=cityscapes_to_foggy", *tiny_resnet, "adapt.effort=0.003", "seed=1"]

    outputs = [run_tool(name, *options) for name in ("train_net", "adapt_domain", "eval_net")]

    adapted = Detector.load(tmp_path / "runs/cityscapes/foggy_0.02_seed1.safetensors")
    foggy = adapted.evaluate(tmp_path / "data/cityscapes", split="val_foggy_0.02")
    assert adapted.model.settings.preset == "paper"
    assert outputs[2].strip() == foggy.table().strip()
