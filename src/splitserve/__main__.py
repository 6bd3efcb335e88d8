"""The `splitserve` command, also as `python -m splitserve`."""

import sys

from splitserve.linux import why_unsupported


def main() -> int:
    if reason := why_unsupported():
        sys.exit(reason)

    from splitserve.cli.main import main as run_command

    return run_command()


if __name__ == "__main__":
    sys.exit(main())
