"""The `ferrule` command: argument parsing and display only."""

from ferrule.cli.commands import main

__all__ = ["main"]
