"""Base training with loader threads, with DDP, and resumed from checkpoints."""

import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from detfs import Detector, read_dataset
from detfs.cli.main import main
from detfs.data.formats.coco import write_coco
from detfs.data.images import save_image
from detfs.errors import ImageError, TrainingError
from detfs.training.checkpoints import Checkpoint


@pytest.fixture
def data_directory(make_dataset, tmp_path):
    """A COCO dataset of five images. The last has a different size, and so a separate batch."""
    dataset, images = make_dataset(5), []
    for index, image in enumerate(dataset.images):
        pixels = image.source[: 150 if index == 4 else None]
        save_image(pixels, path := tmp_path / "dataset" / f"{index}.png")
        images.append(replace(image, source=path, size=(pixels.shape[1], pixels.shape[0])))
    write_coco(replace(dataset, images=images), tmp_path / "dataset" / "labels.json")
    return tmp_path / "dataset"


def build_train_arguments(data_directory, output_path, overrides, *options):
    settings = [f"--set={override}" for override in overrides]
    return [
        "train",
        str(data_directory),
        f"--out={output_path}",
        "--device=cpu",
        *settings,
        *options,
    ]


@pytest.fixture(params=["default", "paper"])
def preset_config(request, tiny_overrides, tiny_resnet):
    overrides = tiny_overrides if request.param == "default" else [*tiny_resnet, "precision=fp32"]
    return request.param, [*overrides, "train.epochs=1", "train.tokens=48"]


def test_train_with_two_processes_matches_single_process(preset_config, data_directory, tmp_path):
    preset, overrides = preset_config
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    arguments = build_train_arguments(
        data_directory, tmp_path / "distributed", overrides, "--preset", preset
    )
    subprocess.run([*torchrun, "--local-addr=127.0.0.1", "-m", "detfs", *arguments], check=True)

    def train_weights(*extra_overrides):
        detector = Detector.train(
            data_directory, preset=preset, overrides=[*overrides, *extra_overrides], device="cpu"
        )
        return detector.model.network.state_dict()

    single_process, initial = train_weights(), train_weights("train.learning_rate=0")
    distributed = load_file(tmp_path / "distributed")
    for prefix in ("box_head", "rpn", "classifier.representatives"):
        names = [name for name in single_process if name.startswith(prefix)]
        total_update = sum((single_process[name] - initial[name]).abs().sum() for name in names)
        assert (
            sum((single_process[name] - distributed[f"0.{name}"]).abs().sum() for name in names)
            < 0.01 * total_update
        )


def test_train_command_resumes_to_identical_file_after_kill(
    tiny_overrides, data_directory, tmp_path, capsys
):
    overrides = [*tiny_overrides, "train.epochs=8"]
    Detector.train(data_directory, overrides=overrides, device="cpu").save(
        tmp_path / "uninterrupted"
    )
    arguments = build_train_arguments(
        data_directory, tmp_path / "model", [*overrides, "train.checkpoint_seconds=0"]
    )

    with subprocess.Popen([sys.executable, "-m", "detfs", *arguments]) as process:
        while process.poll() is None and not any(tmp_path.glob("model.checkpoints/*.checkpoint")):
            time.sleep(0.01)
        process.kill()
    assert main(arguments) == 0

    assert "Resuming from step" in capsys.readouterr().err
    assert (tmp_path / "model").read_bytes() == (tmp_path / "uninterrupted").read_bytes()
    assert not (tmp_path / "model.checkpoints").exists()


@pytest.mark.parametrize(  # after the first epoch, after the last, and mid-epoch
    ("preset_config", "interrupted_step"),
    [("default", 4), ("default", 8), ("paper", 6)],
    indirect=["preset_config"],
)
def test_train_resumes_to_identical_weights_from_any_step(
    preset_config, data_directory, tmp_path, monkeypatch, interrupted_step
):
    preset, overrides = preset_config
    overrides = [*overrides, "train.epochs=2", "train.checkpoint_seconds=0"]
    options = {"preset": preset, "overrides": overrides, "device": "cpu"}
    expected = Detector.train(data_directory, **options).model.network.state_dict()
    save_if_due = Checkpoint.save_if_due

    def save_and_interrupt(self, optimizer, step, is_last_step):
        save_if_due(self, optimizer, step, is_last_step=is_last_step)
        if step == interrupted_step:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save_if_due", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        Detector.train(data_directory, checkpoints=tmp_path, **options)
    resumed = Detector.train(
        data_directory, checkpoints=tmp_path, **options
    ).model.network.state_dict()

    torch.testing.assert_close(resumed, expected, atol=0, rtol=0)


def test_train_reads_only_checkpoint_with_matching_run_hash(
    tiny_overrides, data_directory, tmp_path
):
    dataset = read_dataset(data_directory)
    Detector.train(dataset, checkpoints=tmp_path, overrides=tiny_overrides)
    (checkpoint_path,) = tmp_path.glob("*.checkpoint")
    checkpoint_path.write_bytes(b"truncated")

    with pytest.raises(TrainingError, match="is corrupt"):
        Detector.train(dataset, checkpoints=tmp_path, overrides=tiny_overrides)
    Detector.train(dataset, checkpoints=tmp_path, overrides=[*tiny_overrides, "seed=1"])
    dataset.images[0].boxes[0, 0] += 1
    Detector.train(dataset, checkpoints=tmp_path, overrides=tiny_overrides)

    assert len(list(tmp_path.glob("*.checkpoint"))) == 3


def test_train_with_workers_gives_identical_weights_and_reports_corrupt_image(
    tiny_overrides, data_directory
):
    def train_weights(workers):
        overrides = [*tiny_overrides, "cache.gigabytes=0", f"train.workers={workers}"]
        return Detector.train(
            data_directory, overrides=overrides, device="cpu"
        ).model.network.state_dict()

    torch.testing.assert_close(train_weights(1), train_weights(0), atol=0, rtol=0)

    (data_directory / "2.png").write_bytes((data_directory / "2.png").read_bytes()[:2000])
    with pytest.raises(ImageError, match=r"^\S*2\.png: the image is corrupt"):
        train_weights(1)
