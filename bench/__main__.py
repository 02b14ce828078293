"""Update the scoreboard: python -m bench [SUITE ...] [--device NAME ...]

It runs the suites on this machine's devices, saves the rows in bench/results, and draws
docs/performance.md and the README's figures from all the results there.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import charts, pages, results, timing
from bench.report import Row
from bench.suites import SUITES


def run(suite, device, options):
    """Run a suite under pytest, and return its rows, or None if a benchmark failed."""
    variables = dict(os.environ)
    if suite is SUITES["trained"] and (older := variables.get("OPKERNELS_TEST_OPENCV4")):
        variables["PYTHONPATH"] = os.pathsep.join([older, *sys.path])
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "rows")).touch()
        command = [sys.executable, "-m", "pytest", "-q", "--benchmark", f"bench/{suite.file}"]
        command += ["--device", device, *options.split(), f"--rows={file}"]
        if subprocess.run(command, cwd=pages.ROOT, env=variables).returncode:
            return None
        return [Row(*json.loads(line)) for line in file.read_text().splitlines()]


def main():
    parser = argparse.ArgumentParser("python -m bench", description=__doc__.partition("\n\n")[2])
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--device", action="append", help="default: one of each kind found")
    parser.add_argument("--draw", action="store_true", help="only draw, from the saved results")
    options, failed = parser.parse_args(), []
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"the suites are {', '.join(SUITES)}, not {', '.join(unknown)}")
    for device in [] if options.draw else options.device or timing.found():
        try:
            board, sort = results.board_for(device), results.sort_of(device)
        except (ValueError, RuntimeError) as error:
            parser.error(str(error))
        names = [name for name in options.suites or SUITES if sort in SUITES[name].runs]
        if options.device and not names:
            parser.error(f"{device} has none of those suites")
        for name in names:
            runs = [run(SUITES[name], device, each) for each in SUITES[name].runs[sort]]
            if None in runs:
                failed.append(f"{name} on {device}")
            elif rows := [row for rows in runs for row in rows]:
                board.save(name, rows, results.software(device))
            else:
                print(f"{name} was skipped on {device}")
    if not (boards := results.saved()):
        return f"{results.FOLDER} has no results, so nothing is drawn"
    for path, text in pages.drawn(boards).items():
        path.write_text(text, "utf-8")
    charts.draw(boards)
    return f"failed, and so not saved: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
