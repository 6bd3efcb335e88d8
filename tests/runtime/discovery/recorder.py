"""Records the frames that cross one interface, of a namespace that a test made.

python -m tests.runtime.discovery.recorder INTERFACE FILE
"""

import socket
import sys

_EVERY_PROTOCOL = 3


def main(interface, path):
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as tap, open(path, "wb", 0) as file:
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 26)
        tap.bind((interface, _EVERY_PROTOCOL))
        print("recording", flush=True)
        while True:
            file.write(tap.recv(1 << 17))


if __name__ == "__main__":
    main(*sys.argv[1:])
