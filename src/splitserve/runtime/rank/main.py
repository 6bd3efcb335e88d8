"""Where every rank begins, whoever launched it. It is given plain data and nothing else.

Run as a module, it reads its launch from standard input, and ends when that pipe closes. The pipe
is how it learns of its parent's death: `PR_SET_PDEATHSIG` fires when the creating *thread* ends.
"""

import os
import sys
import threading
from typing import NoReturn

import msgspec
import uvloop

from splitserve.errors import SplitserveError
from splitserve.protocol.launch import RankLaunch
from splitserve.runtime.rank.control_loop import Rank
from splitserve.runtime.shutdown import wait_for_parent_to_go


def run_rank(launch_json: bytes) -> str:
    """Serve until the rank crashes or is abandoned. Returns a cause that has not been reported."""

    async def serve() -> str:
        return await Rank(msgspec.json.decode(launch_json, type=RankLaunch)).run()

    try:
        return uvloop.run(serve())
    except SplitserveError as error:
        return str(error)


def _exit_with_parent() -> NoReturn:
    wait_for_parent_to_go(sys.stdin.fileno())
    os._exit(0)


def main() -> NoReturn:
    launch_json = sys.stdin.buffer.readline()
    if not launch_json.endswith(b"\n"):
        os._exit(0)
    threading.Thread(target=_exit_with_parent, name="parent", daemon=True).start()
    if cause := run_rank(launch_json):
        print(cause, file=sys.stderr, flush=True)
    # The compute thread may be in the middle of a step, and nothing here needs tidying.
    os._exit(1)


if __name__ == "__main__":
    main()
