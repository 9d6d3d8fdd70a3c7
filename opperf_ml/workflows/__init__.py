"""Whatever the command does, as Python calls."""
