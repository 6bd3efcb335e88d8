"""The manual against the tree and the code."""

import argparse
import re
from pathlib import Path

import pytest

from splitserve.bench.workloads import requests
from splitserve.cli import logs
from splitserve.cli.main import build_parser
from splitserve.config import text_files
from splitserve.config.engine import EngineConfig
from splitserve.frontend import sampling_params
from splitserve.frontend.parsers import tool_choice
from splitserve.frontend.structured import check_process, compiler
from splitserve.frontend.structured import params as structured
from splitserve.frontend.tokenization import prompts
from splitserve.models.loader import files
from splitserve.runtime.external_proxy import mooncake_config
from splitserve.server.http import admission, body, connections
from splitserve.server.openai import preprocessing

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)

TREES = ("src", "csrc", "tests", "testkit", "benchmarks")
UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
LIMITS = {
    "body": body.MAX_BODY_BYTES,
    "JSON depth": body.MAX_DEPTH,
    "JSON arrays and objects": body.MAX_CONTAINERS,
    "prompts in a request, times `n`": preprocessing.MAX_CHOICES,
    "`n`": sampling_params.MAX_CHOICES,
    "messages in a chat": prompts.MAX_MESSAGES,
    "stop strings": sampling_params.MAX_STOP_STRINGS,
    "characters in a stop string": sampling_params.MAX_STOP_STRING_CHARS,
    "`stop_token_ids`": sampling_params.MAX_STOP_TOKEN_IDS,
    "`logit_bias`": sampling_params.MAX_LOGIT_BIASES,
    "likeliest tokens at a position": sampling_params.MAX_LOGPROBS,
    "tools": tool_choice.MAX_TOOLS,
    "characters in a schema or grammar": structured.MAX_GRAMMAR_CHARS,
    "processor time to compile one": compiler.MAX_COMPILE_S,
    "memory to compile one": check_process._MAX_MEMORY_BYTES,
    "requests with no first token yet": EngineConfig.max_waiting_requests,
    "bodies of all open requests": admission.MAX_HELD_BODY_BYTES,
    "request line and headers": connections.MAX_HEAD_BYTES,
    "time to send them": connections.HEAD_TIMEOUT_S,
    "time to send the body": body.BODY_TIMEOUT_S,
    "time in which a client reads nothing": connections.UNREAD_TIMEOUT_S,
    "idle time between requests": connections.IDLE_TIMEOUT_S,
    "pipelined requests": connections.MAX_PIPELINED,
    "time in which the log's reader takes nothing": logs.WRITE_TIMEOUT_S,
    "`--config` and `--profile`": text_files.MAX_TEXT_BYTES,
    "`--kv-config`": mooncake_config._MAX_BYTES,
    "a model's JSON files": files.MAX_JSON_BYTES,
    "requests in a trace": requests.MAX_REQUESTS,
}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def subcommands(parser):
    found = [each for each in parser._actions if isinstance(each, argparse._SubParsersAction)]
    return found[0].choices if found else {}


@every_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@every_page
def test_every_command_has_the_flags_that_it_is_shown_with(page):
    text = page.read_text().replace("\\\n", " ")
    for line in re.findall(r"(?:^|`)splitserve ([a-z][^`#\n]*)", text, re.M):
        parser, words = build_parser(), line.split()
        while words and words[0] in subcommands(parser):
            parser = subcommands(parser)[words.pop(0)]
        flags = {word.partition("=")[0] for word in words if word.startswith("--")}
        assert flags <= parser._option_string_actions.keys(), line


@pytest.mark.parametrize("name", ["architecture.md", "contributing.md"])
def test_every_path_that_a_page_shows_exists(name):
    files = [str(path) for top in TREES for path in (ROOT / top, *(ROOT / top).rglob("*"))]
    for path in re.findall(r"`([\w/]+(?:/|\.py))`", (ROOT / "docs" / name).read_text()):
        assert any(file.endswith("/" + path.rstrip("/")) for file in files), path


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    assert [page.name for page in pages if f"](docs/{page.name})" not in readme.read_text()] == []


def test_the_limits_are_those_of_the_code():
    rows = re.findall(
        r"^\| (.+?) \| (\d[\d,.]*) ?(.iB)?", (ROOT / "docs/limits.md").read_text(), re.M
    )
    stated = {what: float(n.replace(",", "")) * UNITS.get(unit, 1) for what, n, unit in rows}
    assert {what: stated[what] for what in LIMITS} == LIMITS
