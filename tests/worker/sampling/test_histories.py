"""A plan carries only a history's end. `tests/core/` checks the whole of it under faults."""

from splitserve.core.sequence import Sequence
from splitserve.protocol.request import Request, Sampling
from splitserve.protocol.step import PENDING_TOKEN, SamplingMetadata
from splitserve.worker.sampling.histories import Histories

PENALTY = Sampling(presence_penalty=1.0)


def completed(histories, *rows):
    """Rows of sequence 7, each a position and the tokens before it."""
    samples = [SamplingMetadata(PENALTY, position, 2, end) for position, end in rows]
    histories.complete([7] * len(samples), samples)
    return [(each.history_id, each.history.copy()) for each in samples]


def test_a_sequence_sends_each_token_once_it_is_known_and_never_again():
    request = Request(prompt=[1, 2, 3], max_tokens=9, sampling=PENALTY)
    sequence = Sequence(7, None, 0, request, request.prompt.copy())
    chunks = [sequence.schedule(2), sequence.schedule(1), sequence.schedule(1)]
    sequence.append(4)
    chunks.append(sequence.schedule(1))
    sequence.append(5)
    sequence.append(6)
    chunks.append(sequence.schedule(1))
    rows = [(each.position, each.history) for chunk in chunks for each in chunk.samples]
    assert rows == [(3, [1, 2, 3]), (4, [PENDING_TOKEN]), (5, [4, PENDING_TOKEN]), (6, [5, 6])]
    histories = Histories()
    assert [completed(histories, row) for row in rows][-2:] == [
        [(0, [1, 2, 3, 4, PENDING_TOKEN])],
        [(0, [1, 2, 3, 4, 5, 6])],
    ]


def test_a_sequence_that_begins_again_shares_no_id_with_its_past():
    histories = Histories()
    [(first, _)] = completed(histories, (2, [1, 2]))
    [(second, tokens)] = completed(histories, (3, [4, 5, 6]))
    assert (first != second, tokens) == (True, [4, 5, 6])
    histories.release([7])
    assert len(histories) == 0


def test_later_rows_of_a_chunk_leave_the_history_as_it_was():
    histories = Histories()
    rows = completed(histories, (2, [1, 2]), (3, [8]), (4, [9]))
    assert rows == [(0, [1, 2]), (0, [1, 2, 8]), (0, [1, 2, 8, 9])]
    assert completed(histories, (3, [3])) == [(0, [1, 2, 3])]
