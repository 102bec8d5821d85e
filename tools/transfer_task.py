"""Adding classes without labels with TTNet, through Hydra. Options: configs/transfer_task.yaml."""

from detfs.cli.hydra_tools import run_hydra_application
from detfs.cli.prompt_tools import transfer_task

if __name__ == "__main__":
    run_hydra_application("transfer_task", transfer_task)
