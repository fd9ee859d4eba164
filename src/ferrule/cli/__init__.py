"""The `ferrule` command: argument parsing and display only."""

# Importing a command's module registers it.
from ferrule.cli import build as build
from ferrule.cli import convert as convert
from ferrule.cli import devices as devices
from ferrule.cli import generate as generate
from ferrule.cli import inspect as inspect
from ferrule.cli import quantize as quantize
from ferrule.cli import selftest as selftest
from ferrule.cli import tune as tune
from ferrule.cli import warm as warm
from ferrule.cli.commands import main

__all__ = ["main"]
