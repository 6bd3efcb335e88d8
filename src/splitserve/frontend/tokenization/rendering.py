"""Running a chat template as transformers does, without the seconds that importing that takes.

A template is a stranger's program. It runs in Jinja's sandbox, and is given only plain data.
"""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2 import exceptions, ext, nodes, parser, sandbox, utils

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # the first that is set counts
# Put after a message that is to be continued. It loses its space if the template trims messages.
_END = "CONTINUE_FINAL_MESSAGE_TAG "
_PLAIN_FORMS: dict[type, Any] = {Mapping: dict, str: str.__str__, int: int, float: float}


def render_chat(
    messages: Sequence[Mapping[str, Any]],
    *,
    chat_template: str,
    continue_final_message: bool = False,
    **variables: Any,
) -> str:
    """Takes the keywords of transformers' `apply_chat_template`."""
    chat, variables = msgspec.to_builtins((messages, variables), enc_hook=_plain)
    chat = list(map(_with_usual_keys, chat))
    if not continue_final_message:
        return compile_template(chat_template).render(variables, messages=chat)
    content = chat[-1]["content"]
    chat[-1]["content"] += _END
    text = compile_template(chat_template).render(variables, messages=chat)
    before, found, after = text.rpartition(_END.strip())
    if not found or "content" not in chat_template or content.strip() not in text:
        raise ValueError("continue_final_message is set, but it leaves out or changes that message")
    return before if after.startswith(" ") else before.rstrip()


@functools.lru_cache
def compile_template(source: str) -> jinja2.Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise,
        strftime_now=lambda form: datetime.now().strftime(form),
        dict=_DictMaker(),
        namespace=_Namespace,
    )
    return environment.from_string(source)


def _with_usual_keys(message: dict[str, Any]) -> dict[str, Any]:
    """Most templates read `reasoning_content`, and gpt-oss's reads `thinking`."""
    message = {key: value for key, value in message.items() if value is not None}
    for key in filter(message.__contains__, _REASONING_KEYS):
        return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _plain(value: Any) -> object:
    """Python callers may pass objects, whose methods the sandbox would let a template call."""
    for kind, convert in _PLAIN_FORMS.items():
        if isinstance(value, kind):
            return convert(value)
    for method in ("model_dump", "tolist"):  # pydantic's and numpy's
        if hasattr(value, method):
            return getattr(value, method)()
    if callable(value):
        raise TypeError("a function is not JSON data; give a tool as its schema")
    return f"<{type(value).__name__}>"


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys, and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_text"), [], [], body).set_lineno(line)

    def _text(self, caller: Callable[[], str]) -> str:
        return caller()


class _DictMaker:
    """`dict` without the class's other methods, which could change what the sandbox protects."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


class _Namespace(utils.Namespace):
    """Refuses names like `__html__`, which Python and Jinja would call outside the sandbox."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise exceptions.SecurityError(f"a namespace can't hold {name!r}")
        super().__setitem__(name, value)
