import random

from splitserve.frontend.tokenization.stop_strings import StopScanner


def expected_cut(text, stops):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(found, key=len)
            return text[: end - len(stop)], stop
    return text, None


def test_the_cut_is_the_same_however_the_text_is_divided():
    rng = random.Random(0)

    def word(low, high):
        return "".join(rng.choices("ab𠜎", k=rng.randint(low, high)))

    for _ in range(5000):
        stops = [word(1, 6) for _ in range(rng.randint(1, 3))]
        parts = [word(0, 4) for _ in range(rng.randint(1, 8))]
        scanner, shown, stop = StopScanner(stops), "", None
        for count, part in enumerate(parts, 1):
            text, stop = scanner.feed(part, last=count == len(parts))
            shown += text
            if stop:
                break
            held = "".join(parts[:count]).removeprefix(shown)
            assert any(candidate.startswith(held) for candidate in stops)
        assert (shown, stop) == expected_cut("".join(parts), stops)


def test_a_near_miss_is_held_and_then_released():
    scanner = StopScanner(["END"])
    assert scanner.feed("the E", last=False) == ("the ", None)
    assert scanner.feed("N", last=False) == ("", None)
    assert scanner.feed("E", last=False) == ("EN", None)
    assert scanner.feed("N", last=True) == ("EN", None)
