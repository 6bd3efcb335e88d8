"""`--trace`, in each format."""

import gzip
import json
import math

from splitserve.bench.traces.reader import read_trace
from splitserve.bench.workloads.prompts import prompt_token_ids
from splitserve.bench.workloads.requests import MAX_TOKENS
from splitserve.bench.workloads.synthetic import with_arrivals
from splitserve.errors import ConfigError
from tests.fuzz.harness import Target, written
from tests.fuzz.mutation import mutate_bytes, mutate_json, mutate_json_lines, mutate_text

TABLES = [
    b"TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:17:03.9799600,4808,10\n"
    b"2023-11-16 18:17:04.0319600,3180,8\n2023-11-17T00:00:01+02:00,110,27\n",
    b'A title\n\ntime_s;prompt;output;hash_ids\n0,5;1.200;4;"[1, 2]"\n# a note\n'
    b"2;7;0;\n3;9;1;[1]\n",
    b"date\ttime\tinput_len\toutput_len\n13/02/2024\t11:59 PM\t5\t6\n"
    b"Wed 14th Feb 2024\t0:01\t7\t8\n",
    b"timestamp prompt output\n1700000000 10 2\n1700000003 20 3\n",
    b"time|isl|osl\n23:59:58|10|2\n00:00:01|20|3\n",
    b"10,2\n20,3\n",
]
MOONCAKE = b"""{"timestamp": 0, "input_length": 700, "output_length": 5, "hash_ids": [0, 1]}
{"timestamp": 3000, "input_length": 600, "output_length": 9, "hash_ids": [0, 2]}
{"timestamp": 2000, "input_length": 20, "output_length": 1, "hash_ids": [3]}
"""
SHAREGPT = [
    {"conversations": [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi there"}]},
    {"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]},
]


def read(data, folder):
    path = written(folder, "trace", data)
    for limit in (2, None):
        workload = read_trace(path, limit).workload
        _check(workload)
        _check(workload.resized(5))
        _check(with_arrivals(workload, "poisson"))
        if workload.rate:
            _check(workload.at_rate(1e-6))
    for request in workload.limited(2048, "truncate").requests[:3]:
        assert len(prompt_token_ids(request, 0)) == request.prompt_tokens


def _check(workload):
    arrivals_s = [request.arrival_s for request in workload.requests]
    assert arrivals_s[0] == 0
    assert all(map(math.isfinite, arrivals_s))
    assert arrivals_s == sorted(arrivals_s)
    assert workload.rate is None or 0 < workload.rate < math.inf
    for request in workload.requests:
        assert 0 < request.prompt_tokens <= MAX_TOKENS
        assert 0 < request.output_tokens <= MAX_TOKENS


def _encodings():
    return [gzip.compress(MOONCAKE, mtime=0), TABLES[0].decode().encode("utf-16")] + [
        MOONCAKE.decode().encode(encoding) for encoding in ("utf-8-sig", "utf-16-be", "utf-32")
    ]


TARGETS = {
    "trace-csv": Target(lambda: TABLES, mutate_text, read, ConfigError, 600),
    "trace-mooncake": Target(lambda: [MOONCAKE], mutate_json_lines, read, ConfigError),
    "trace-sharegpt": Target(
        lambda: [json.dumps(SHAREGPT).encode()], mutate_json, read, ConfigError
    ),
    "trace-encoded": Target(_encodings, mutate_bytes, read, ConfigError, 200),
}
