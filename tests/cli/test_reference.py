from pathlib import Path

from splitserve.cli.reference import render

PAGE = Path(__file__).parents[2] / "docs" / "options.md"


def test_the_options_page_is_current():
    assert PAGE.read_text() == render() + "\n", (
        "run: python -m splitserve.cli.reference > docs/options.md"
    )
