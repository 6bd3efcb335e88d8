"""The logprobs benchmark pairs its timings rightly, and runs."""

from benchmarks import logprobs


async def test_the_order_swaps_each_round_and_the_first_round_is_dropped():
    calls = []

    async def seconds(**fields):
        calls.append(bool(fields))
        return len(calls)

    assert await logprobs.interleave(seconds, {"logprobs": 5}, 2) == [(4, 3), (5, 6)]
    assert calls == [False, True, True, False, False, True]


def test_it_reports_both_costs(tiny_llama, monkeypatch, capsys):
    flags = ["--model", tiny_llama, "--rounds", "2", "--prompt", "100", "--tokens", "4"]
    monkeypatch.setattr("sys.argv", ["logprobs", *flags])
    logprobs.main()
    _, prompt, streams = capsys.readouterr().out.splitlines()
    assert prompt.startswith("a prompt of 100 tokens")
    assert streams.startswith("16 streams")
