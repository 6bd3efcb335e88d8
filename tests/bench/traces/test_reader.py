import gzip
import json
import os
from pathlib import Path

import pytest

from splitserve.bench.traces import files, reader
from splitserve.bench.traces.reader import read_trace
from splitserve.errors import ConfigError

AZURE = """\
TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-30 23:59:58.5000000,4808,10
2023-11-30 23:59:59.7500000,3000,8
2023-12-01 00:00:02.0000000,110,27
"""
EXPECTED = [(0, 4808, 10), (1.25, 3000, 8), (3.5, 110, 27)]
MOONCAKE = [
    {"timestamp": 500, "input_length": 4808, "output_length": 10, "hash_ids": [0, 1]},
    {"timestamp": 1750, "input_length": 3000, "output_length": 8, "hash_ids": [0, 2]},
    {"timestamp": 4000, "input_length": 110, "output_length": 27, "hash_ids": [3]},
]
JSON_LINES = "".join(json.dumps(each) + "\n" for each in MOONCAKE)
HEADER, *ROWS = AZURE.splitlines(keepends=True)


def timed(title, *times):
    rows = (f"{time};{row[1]};{row[2]}\n" for time, row in zip(times, EXPECTED, strict=True))
    return f"{title};Prompt tokens;Output tokens\n" + "".join(rows)


@pytest.fixture
def read(tmp_path):
    def read(contents, *arguments):
        path = tmp_path / "trace"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return read_trace(str(path), *arguments)

    return read


def shape(trace):
    requests = trace.workload.requests
    return [(round(r.arrival_s, 3), r.prompt_tokens, r.output_tokens) for r in requests]


SAVED = {
    "azure": AZURE,
    "bom-crlf": "\ufeff" + AZURE.replace("\n", "\r\n"),
    "old-mac": AZURE.replace("\n", "\r"),
    "utf-16-tabs": AZURE.replace(",", "\t").encode("utf-16"),
    "utf-16-json": JSON_LINES.encode("utf-16"),
    "long-notes": AZURE.replace("\n", "\n# " + "note " * 1000 + "\n"),
    "legacy-title": ("Requêtes: prompt and output\n\n" + AZURE).encode("cp1252"),
    "gzip": gzip.compress(AZURE.encode()),
    "lower-case": AZURE.lower(),
    "blank-rows": AZURE.replace("\n", "\n\n,,\n# a note\n"),
    "joined-files": HEADER + ROWS[0] + HEADER + ROWS[1] + ROWS[2],
    "newest-first": HEADER + "".join(reversed(ROWS)),
    "german": "sep=;\n" + AZURE.replace(",", ";").replace(".", ",").replace("4808", "4.808"),
    "grouped": AZURE.replace("4808", '"4,808"').replace("3000", '"3,000"'),
    "floats": AZURE.replace("4808", "4808.000").replace(",8\n", ",8.000\n"),
    "spaces": "time  isl  osl\n0  4808  10\n1.25  3000  8\n3.5  110  27\n",
    "texts-too": 'time,prompt_len,prompt,osl\n0,4808,"a\nb",10\n1.25,3000,c,8\n3.5,110,d,27\n',
    "american": timed(
        "Time", "11/30/2023 11:59:58.5 PM", "11/30/2023 11:59:59.75 PM", "12/1/2023 12:00:02 AM"
    ),
    "dotted": timed("ts", "30.11.23 23:59:58,5", "30.11.23 23:59:59,75", "01.12.23 00:00:02"),
    "zones": timed(
        "ts", "2023-11-30T23:59:58.5Z", "2023-12-01T05:29:59.75+05:30", "30 Nov 2023 19:00:02 -0500"
    ),
    "one-unclear-day": timed("ts", "1/2/24 9:00:00", "1/2/24 9:00:01.25", "1/2/24 9:00:03.5"),
    "clock": timed("time", "23:59:58.5", "23:59:59.75", "00:00:02"),
    "milliseconds": timed("Arrival (ms)", 0, 1250, 3500),
    "epoch-ms": timed("timestamp", 1700000000000, 1700000001250, 1700000003500),
    "days": timed("time_days", *(45246 + time / 86400 for time in (0, 1.25, 3.5))),
    "mooncake": JSON_LINES,
    "json-array": json.dumps(MOONCAKE, indent=2),
    "json-as-typed": "// exported\n" + JSON_LINES.upper().replace("[0,", '["0",'),
}


@pytest.mark.parametrize("contents", SAVED.values(), ids=SAVED)
def test_a_trace_reads_alike_however_it_was_saved(read, contents):
    trace = read(contents)
    assert shape(trace) == EXPECTED
    assert trace.workload.rate == pytest.approx(2 / 3.5)


REFUSED = {
    "line 3: the prompt length is 'n/a'": AZURE.replace("3000", "n/a"),
    "line 5: the output length is '-8'": "Title\n\n" + AZURE.replace(",8\n", ",-8\n"),
    "line 4: the output length is '2.7'": AZURE.replace("27", "2.7"),
    "line 2: the prompt length 4.000 is ambiguous": AZURE.replace("4808", "4.000"),
    "line 2: expected 3 values, found 4": AZURE.replace("4808", "4,808"),
    "line 4: expected 3 values, found 2": AZURE.removesuffix(",27\n"),
    "line 4: the date is '2023-13-01'": AZURE.replace("-12-", "-13-"),
    "line 3: the time is '#REF!'": timed("ts", 0, "#REF!", 2),
    "line 3: the day and month of 2/2/24": timed("ts", "1/2/24 9:00", "2/2/24 9:00", "3/2/24 9:00"),
    "line 2: the time 17:04.0 has lost its hour": timed("ts", "17:04.0", "17:04.1", "17:04.2"),
    "line 2: the time 45246.1 may be seconds": timed("ts", 45246.1, 45246.2, 45246.3),
    "line 3: has a number for its time": timed("ts", "9:00:00", 5, 6),
    "line 1: no header names the lengths": "a,b,c\n1,2,3\n",
    "line 2: this record is not valid JSON": JSON_LINES.replace("3000,", "3000"),
    "line 3: hash_ids is": JSON_LINES.replace("[3]", "[[3]]"),
    "line 2: expected input_length": JSON_LINES.replace('"input_length": 3000,', ""),
    "line 1: the prompt length is True": JSON_LINES.replace("4808", "true"),
    "is the file cut": json.dumps(MOONCAKE)[:-1],
    "nests too deep": '{"a": ' + "[" * 200_000,
    "holds no request": HEADER,
    "save it as CSV": b"PK\x03\x04....",
    "can't read": gzip.compress(AZURE.encode())[:-9],
}


@pytest.mark.parametrize(("message", "contents"), REFUSED.items(), ids=list(REFUSED))
def test_a_bad_trace_is_refused_with_its_line(read, message, contents):
    with pytest.raises(ConfigError, match=message):
        read(contents)


def test_mooncake_keeps_its_prefixes_across_the_reads_of_a_long_file(read, monkeypatch):
    monkeypatch.setattr(files, "_SNIFF_CHARS", 7)
    monkeypatch.setattr(files, "_READ_CHARS", 7)
    requests = read(JSON_LINES).workload.requests
    assert [each.prefix_ids for each in requests] == [(0, 1), (0, 2), (3,)]
    assert requests[0].prefix_span_tokens == 512
    with pytest.raises(ConfigError, match="line 4: expected a JSON object"):
        read(JSON_LINES + '"text"\n')


def test_bare_lengths_have_no_times_and_empty_ones_are_left_out(read):
    trace = read("100,10\n50,0\n200,20\n")
    assert shape(trace) == [(0, 100, 10), (0, 200, 20)]
    assert (trace.is_timed, trace.empty_lines) == (False, [2])


def test_sharegpt_gives_each_conversations_first_exchange(read):
    def turns(*pairs):
        return {"conversations": [{"from": who, "value": text} for who, text in pairs]}

    chats = [
        turns(("system", "a b"), ("human", "c"), ("gpt", "d e"), ("human", "f"), ("gpt", "g")),
        turns(("human", "unanswered")),
        {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]},
    ]
    trace = read(json.dumps(chats), None, lambda text: len(text.split()))
    assert shape(trace) == [(0, 3, 2), (0, 1, 1)]


def test_a_limit_takes_the_earliest_and_lets_an_oversized_file_through(read, monkeypatch):
    assert shape(read(SAVED["newest-first"], 2)) == EXPECTED[:2]
    monkeypatch.setattr(reader, "MAX_REQUESTS", 2)
    assert shape(read(AZURE, 2)) == EXPECTED[:2]
    with pytest.raises(ConfigError, match="line 4: over the limit of 2 requests"):
        read(AZURE)


@pytest.mark.parametrize("contents", [AZURE, JSON_LINES.replace("[0, 1]", str([0] * 99))])
def test_an_oversized_record_is_refused(read, monkeypatch, contents):
    monkeypatch.setattr(files, "MAX_RECORD_CHARS", 30)
    monkeypatch.setattr(files, "_SNIFF_CHARS", 7)
    monkeypatch.setattr(files, "_READ_CHARS", 7)
    with pytest.raises(ConfigError, match="line 1: a record is over the limit"):
        read(contents)


@pytest.mark.skipif("SPLITSERVE_TEST_DATA" not in os.environ, reason="needs the public traces")
def test_the_public_traces():
    folder = Path(os.environ["SPLITSERVE_TEST_DATA"], "traces")
    azure = shape(read_trace(str(folder / "AzureLLMInferenceTrace_code.csv")))
    assert (len(azure), azure[1]) == (8819, (0.052, 3180, 8))
    mooncake = shape(read_trace(str(folder / "mooncake_conversation_3000.jsonl")))
    assert (len(mooncake), mooncake[-1]) == (3000, (987, 900, 50))
