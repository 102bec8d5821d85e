"""Presets: one backbone with its heads and their settings."""
