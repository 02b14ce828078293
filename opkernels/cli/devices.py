"""List the devices that were found, and say how to enable the rest."""

import argparse

from opkernels._core.errors import DeviceError
from opkernels._runtime import discovery


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing, since this command takes no arguments."""


def run(options: argparse.Namespace) -> int:
    for name in discovery.devices():
        print(f"{name:10} {discovery.find(name).description}")
    for kind in discovery.ACCELERATORS:
        try:
            discovery.backend(kind)
        except DeviceError as error:
            print(f"\n{error}")
    return 0
