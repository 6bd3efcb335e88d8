"""Flags that take several values, beside a MODEL that may come anywhere."""

import os

import pytest

from splitserve.cli.arguments import api_keys
from splitserve.cli.main import build_parser
from splitserve.errors import ConfigError


@pytest.fixture
def parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    (tmp_path / "model.yaml").write_text("model: filed")
    (tmp_path / "lists.yaml").write_text("api-key: [-k, 0123]\nserved-model-name: [a, b]")
    return lambda line: build_parser().parse_args(line.split())


@pytest.fixture
def environ(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.mark.parametrize("command", ["serve", "router"])
@pytest.mark.parametrize(
    ("line", "model", "keys", "names"),
    [
        ("--model mine --served-model-name a b", "mine", None, ["a", "b"]),
        ("--served-model-name a b --model mine", "mine", None, ["a", "b"]),
        ("mine --api-key k l --served-model-name a", "mine", ["k", "l"], ["a"]),
        ("--api-key k mine", "mine", ["k"], None),
        ("--api-key=k mine", "mine", ["k"], None),
        ("--api-key k l mine --port 0", "mine", ["k", "l"], None),
        ("--api-key k l -- mine", "mine", ["k", "l"], None),
        ("--served-model-name a mine --api-key k", "mine", ["k"], ["a"]),
        ("--served-model-name a org/mine --api-key k l", "org/mine", ["k", "l"], ["a"]),
        ("--config model.yaml --served-model-name a b", "filed", None, ["a", "b"]),
        ("--config model.yaml --api-key k folder", "folder", ["k"], None),
        ("--config model.yaml --model mine", "mine", None, None),
        ("--config lists.yaml mine", "mine", ["-k", "0123"], ["a", "b"]),
        ("--config lists.yaml --api-key k mine", "mine", ["k"], ["a", "b"]),
    ],
)
def test_the_model_is_told_from_keys_and_names(parse, command, line, model, keys, names):
    parsed = parse(f"{command} {line}")
    assert (parsed.model, parsed.api_key, parsed.served_model_name) == (model, keys, names)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve a --model b", "given twice"),
        ("router --model a --model b", "given twice"),
        ("serve --model a --api-key=k secret", "given twice"),
        ("serve --api-key secret", "give a MODEL"),
        ("serve --config lists.yaml", "give a MODEL"),
        ("serve --api-key k secret --served-model-name a b", "before the flags"),
        ("serve --config model.yaml --api-key k org/secret", "before the flags"),
    ],
)
def test_a_model_that_is_in_doubt_is_refused_and_no_key_is_shown(parse, capsys, line, cause):
    with pytest.raises(SystemExit):
        parse(line)
    said = capsys.readouterr().err
    assert cause in said
    assert "secret" not in said


@pytest.mark.parametrize(
    ("flag", "variables", "keys"),
    [
        (None, {}, ()),
        (None, {"VLLM_API_KEY": "a b,c\n"}, ("a b,c",)),
        (None, {"SPLITSERVE_API_KEY": "a\r\nb", "VLLM_API_KEY": "c"}, ("a", "b")),
        (["d"], {"SPLITSERVE_API_KEY": "", "VLLM_API_KEY": "c"}, ("d",)),
    ],
)
def test_a_client_finds_the_key_that_a_server_would(environ, flag, variables, keys):
    environ.update(variables)
    assert api_keys.client_key(flag and flag[0]) == next(iter(keys), None)
    assert api_keys.take_server_keys(flag) == keys
    assert environ.keys().isdisjoint(variables)


@pytest.mark.parametrize(
    ("flag", "variables", "source"),
    [
        (["a", " "], {}, "--api-key"),
        ([""], {"VLLM_API_KEY": "a"}, "--api-key"),
        (None, {"SPLITSERVE_API_KEY": " \n"}, "SPLITSERVE_API_KEY"),
        (None, {"VLLM_API_KEY": ""}, "VLLM_API_KEY"),
    ],
)
def test_a_blank_key_is_refused(environ, flag, variables, source):
    environ.update(variables)
    with pytest.raises(ConfigError, match=f"{source} is empty"):
        api_keys.take_server_keys(flag)
