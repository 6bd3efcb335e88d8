"""Small changes to an input. Most keep its syntax, so that they reach the checks behind that."""

import contextlib
import copy
import json
import math
import re

import msgspec

NUMBERS = (
    *(0, 1, -1, 2, 3, 7, 255, 4096, 65536, 1 << 20, 1 << 24, 1 << 31, 1 << 63, -(1 << 63)),
    *((1 << 64) - 1, 10**30, 10**400, -(10**400)),
    *(0.0, -0.0, 0.5, -0.5, 1e-9, 1e-300, 5e-324, 1e4, 1e19, 1e30, 1e308, -1e308),
    *(math.nan, math.inf, -math.inf),
)
STRINGS = (
    *("", " ", "\0", "\n", "\ud800", "a\udcffb", "\u0663", "\xb2", "\u0130", "\U0001f600", "%s{}"),
    *("nan", "inf", "-1", "1e999", "null", "true", "9" * 5000, "a" * 5000, "~nobody/x", "[1.5]"),
)
OTHERS = (None, True, False, [], {}, [[]], [None], [{}], {"": {}})
DEEP = "a deep value"  # stands for one that is too deep for the encoder
PIECES = (
    *(each.encode(errors="surrogatepass") for each in STRINGS),
    *(str(each).encode() for each in NUMBERS),
    *(bytes([each]) for each in b"\"'\\,;:|\t\r#[]{}-.&*!?=\x7f\x80\xff"),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"\xc2\x85", b"\xe2\x80\xa8", b"\\ud800", b"\\U00110000"),
    *(b"\\0", b"&a ", b"*a", b"!!null ", b"---\n", b"%YAML 1.1\n", b"1,000", b"23:59:60"),
    *(b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\xdb\xff\xff\xff\xff", b"\xd6\xff"),
)
_WORD = re.compile(rb"[\w.]+|\s+|.", re.DOTALL)


def mutate_bytes(data, rng):
    start = rng.randint(0, len(data))
    end = start + rng.choice((0, 1, 1, 2, 8, 64))
    part = data[start:end]
    changes = (b"", rng.randbytes(len(part)), rng.choice(PIECES), part * rng.choice((2, 3000)))
    return data[:start] + (rng.choice(changes) + data[end:] if rng.random() < 0.95 else b"")


def mutate_text(data, rng):
    """By words and lines."""
    by_line = rng.random() < 0.2
    parts = (data.splitlines(keepends=True) if by_line else _WORD.findall(data)) or [b""]
    worded = [place for place, part in enumerate(parts) if part[:1].isalnum()]
    place = rng.choice(worded) if worded and rng.random() < 0.6 else rng.randrange(len(parts))
    part, piece = parts[place], rng.choice(PIECES)
    repeated = (part + rng.choice((b"", piece[:4]))) * rng.choice((2, 5 if by_line else 3000))
    parts[place] = rng.choice((b"", piece, piece, piece + part, rng.choice(parts), repeated))
    return b"".join(parts)


def mutate_json(data, rng):
    with contextlib.suppress(ValueError, RecursionError):
        text = json.dumps(_changed(json.loads(data), rng))
        depth = rng.choice((70, 400, 3000))
        return text.replace(f'"{DEEP}"', "[" * depth + "]" * depth).encode()
    return mutate_text(data, rng)


def mutate_json_lines(data, rng):
    lines = data.split(b"\n")
    place = rng.choice((0, rng.randrange(len(lines))))
    lines[place] = mutate_json(lines[place], rng)
    return b"\n".join(lines)


def mutate_msgpack(data, rng):
    with contextlib.suppress(ValueError, TypeError, OverflowError, RecursionError):
        packed = msgspec.msgpack.encode(_changed(msgspec.msgpack.decode(data), rng))
        return packed.replace(msgspec.msgpack.encode(DEEP), b"\x91" * 3000 + b"\x90")
    return mutate_bytes(data, rng)


def _changed(document, rng):
    root = [document]
    places = list(_places(root))
    holder, key = rng.choice(places)
    old = holder[key]
    alike = NUMBERS if isinstance(old, int | float) else STRINGS if isinstance(old, str) else OTHERS
    match rng.randrange(10):
        case 0 if holder is not root:
            del holder[key]
        case 1 if isinstance(holder, dict):
            holder[rng.choice(STRINGS)] = rng.choice((holder.get, holder.pop))(key)
        case 1:
            holder.insert(key, old)
        case 2:
            other, other_key = rng.choice(places)
            holder[key] = copy.deepcopy(other[other_key])
        case 3:
            holder[key] = rng.choice((DEEP, [old], str(old)))
        case 4:
            holder[key] = rng.choice(rng.choice((NUMBERS, STRINGS, OTHERS)))
        case _:
            holder[key] = rng.choice(alike)
    return root[0]


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])
