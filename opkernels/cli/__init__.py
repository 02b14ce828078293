"""This package implements the `opkernels` command. Only `main` is public."""

import argparse
import io
import sys
from collections.abc import Sequence

import opkernels
from opkernels.cli import (
    classify,
    convert,
    demo,
    detect,
    devices,
    export,
    messages,
    profile,
    quantize,
    tune,
    warm,
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    # A result must still be printed if the terminal cannot encode a file's name or a label.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="opkernels", description=str(opkernels.__doc__).splitlines()[0]
    )
    parser.add_argument("--version", action="version", version=opkernels.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    modules = {
        "classify": classify,
        "detect": detect,
        "profile": profile,
        "export": export,
        "quantize": quantize,
        "devices": devices,
        "demo": demo,
        "convert": convert,
        "tune": tune,
        "warm": warm,
    }
    for name, module in modules.items():
        command = commands.add_parser(
            name, help=str(module.__doc__).splitlines()[0], description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )  # fmt: skip
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    words = list(sys.argv[1:] if arguments is None else arguments)
    # argparse allows options between file names only if the subcommand's parser is called directly.
    if words and words[0] in modules:
        options = commands.choices[words[0]].parse_intermixed_args(words[1:])
    else:
        options = parser.parse_args(words)
    try:
        return int(options.run(options))
    except (OSError, ValueError, MemoryError, opkernels.DeviceError) as error:
        messages.error(error)
        return 1
    except KeyboardInterrupt:
        return 130
