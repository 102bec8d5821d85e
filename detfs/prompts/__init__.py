"""Prompts: classes from names and sketches, region search, and masks from boxes."""
