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
            found = discovery.backend(kind).devices()
        except DeviceError as error:
            print(f"\n{error}")
            continue
        for device in found:
            if device.refusal:
                print(f"\n{device.name} ({device.description}) cannot be used: {device.refusal}")
    return 0
