"""Training the sketch and photo encoders, through Hydra. Options: configs/train_doodle.yaml."""

from detfs.cli.hydra_tools import run_hydra_application
from detfs.cli.prompt_tools import train_doodle

if __name__ == "__main__":
    run_hydra_application("train_doodle", train_doodle)
