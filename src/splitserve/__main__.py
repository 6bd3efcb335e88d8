"""The `splitserve` command, also as `python -m splitserve`."""

import sys

from splitserve.linux import why_unsupported

_IMPORTS_BYTES = 384 << 20  # with less, an import fails before anything can say why


def main() -> int:
    if reason := why_unsupported():
        sys.exit(reason)

    from splitserve.runtime.resources.cgroups import find_address_space

    if (limit := find_address_space()) is not None and limit < _IMPORTS_BYTES:
        sys.exit(
            f"splitserve: error: `ulimit -v` gives {limit >> 20} MiB of address space, and its "
            f"libraries alone need {_IMPORTS_BYTES >> 20} MiB; raise `ulimit -v`"
        )

    from splitserve.cli.main import main as run_command

    return run_command()


if __name__ == "__main__":
    sys.exit(main())
