"""The reflight command: one file for each subcommand."""
