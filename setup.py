"""Package layout. Metadata and dependencies are in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    # configs/ sits at the top of the checkout and installs as detfs_configs.
    packages=[
        *find_packages(include=["detfs", "detfs.*"]),
        "detfs_configs",
        "detfs_configs.experiment",
        "detfs_configs.preset",
    ],
    package_dir={"detfs_configs": "configs"},
    package_data={
        "detfs": ["py.typed", "weights/*"],
        "detfs.evaluation": ["*.html"],
        "detfs.ui": ["static/*"],
        "": ["*.yaml"],
    },
)
