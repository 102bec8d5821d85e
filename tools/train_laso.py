"""Training and saving LaSO, through Hydra. Options: configs/train_laso.yaml."""

from detfs.cli.classifier_tools import train_laso
from detfs.cli.hydra_tools import run_hydra_application

if __name__ == "__main__":
    run_hydra_application("train_laso", train_laso)
