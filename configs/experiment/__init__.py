"""Ready experiments, for `+experiment=NAME` in the tools."""
