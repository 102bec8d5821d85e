"""The Hydra configs, installed as the package `detfs_configs`."""
