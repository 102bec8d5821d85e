"""The `detfs` command: one module per subcommand."""
