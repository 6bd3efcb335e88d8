"""`surface.txt` against the code, and against the manual."""

import pytest

from testkit.server import Server
from tests.compatibility.surface import interface, recorded_lines, shown_lines


@pytest.fixture(scope="module")
def lines(tiny_llama):
    with Server(tiny_llama, "--mode", "colocated") as server:
        return interface(server.http.get("/openapi.json").json())


def test_every_recorded_line_still_exists(lines):
    assert sorted(recorded_lines() - lines.keys()) == []


def test_every_recorded_line_is_in_the_manual(lines):
    assert sorted((recorded_lines() & lines.keys()) - shown_lines(lines)) == []


def test_all_that_the_manual_shows_is_recorded(lines):
    unrecorded = sorted(shown_lines(lines) - recorded_lines())
    assert unrecorded == [], "run `python -m tests.compatibility.surface`"
