"""`python -m splitserve` is the `splitserve` command."""

import sys

from splitserve.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
