import logging
import os

from splitserve.cli import logs


def test_a_log_that_nobody_reads_drops_whole_lines_and_then_says_how_many(monkeypatch):
    monkeypatch.setattr(logs, "WRITE_TIMEOUT_S", 0.01)
    reading, writing = os.pipe()
    handler, line = logs._NonBlockingHandler(writing), "é" * 5000

    def log(text):
        handler.handle(logging.makeLogRecord({"msg": text}))

    for _ in range(100):
        log(line)
    got = os.read(reading, 1 << 20)
    log("read again")
    *kept, notice, last = (got + os.read(reading, 1 << 20)).decode().splitlines()
    assert (set(kept), last) == ({line}, "read again")
    assert notice.startswith(f"{100 - len(kept)} lines were dropped")
    os.close(reading)
    log("to a reader that has gone")
    os.close(writing)
