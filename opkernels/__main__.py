"""`python -m opkernels` is the `opkernels` command."""

import sys

from opkernels.cli import main

if __name__ == "__main__":
    sys.exit(main())
