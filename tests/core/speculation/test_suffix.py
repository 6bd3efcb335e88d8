import random

from splitserve.core.speculation.suffix import RecentAnswers, SuffixMatch


def matched(tokens, answers=""):
    match = SuffixMatch()
    match.follow(tokens)
    match.search(answers)
    return match


def longest_by_trying_all(tokens):
    def length(end):
        pairs = enumerate(zip(tokens[:end][::-1], tokens[::-1], strict=False))
        return next((n for n, (a, b) in pairs if a != b), end)

    return max(((length(end), end) for end in range(1, len(tokens))), default=(0, 0))


def test_the_match_is_the_longest_and_then_the_latest():
    draw = random.Random(0)
    for _ in range(300):
        tokens = draw.choices([0, 1, 0xD800, 200_000], k=draw.randint(1, 30))
        length, end = longest_by_trying_all(tokens)
        match = matched(tokens)
        assert match.length == length
        assert match.continuation(1) == (tokens[end : end + 1] if length else [])


def test_a_match_grows_with_no_search_while_it_holds():
    tokens = [*range(50), 99, 10, 11]
    match = matched(tokens)
    match.follow([*tokens, 12, 13, 14])
    assert (match.length, match.continuation(3)) == (5, [15, 16, 17])
    match.follow([*tokens, 12, 13, 14, 40])
    assert match.continuation(3) == []


def test_a_cycle_is_drafted_for_longer_than_it_has_run():
    assert matched([7, 1, 2, 1, 2]).continuation(5) == [1, 2, 1, 2, 1]


def test_an_answer_drafts_only_under_its_own_salt_and_to_its_end():
    answers = RecentAnswers()
    answers.add(b"mine", [1, 2, 3, 4])
    answers.add(b"mine", [5, 6])
    assert matched([9, 1, 2], answers.of(b"mine")).continuation(8) == [3, 4]
    assert matched([9, 1, 2], answers.of(b"")).continuation(8) == []


def test_answers_are_bounded():
    answers = RecentAnswers()
    for salt in range(100):
        answers.add(bytes([salt]), [1])
    for _ in range(3):
        answers.add(b"long", [1] * 20_000)
    assert (answers.of(b"\0"), len(answers.of(b"long"))) == ("", 1 << 15)
