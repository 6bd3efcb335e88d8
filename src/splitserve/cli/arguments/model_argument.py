"""Which of a command line's words is MODEL. No error here quotes one, since it may be a key."""

import os
from collections.abc import Mapping, Sequence

from splitserve.errors import ConfigError


def choose_model(
    typed: Sequence[str], from_file: str | None, lists: Mapping[str, list[str]]
) -> str:
    """`typed` has MODEL and each `--model`, and `from_file` is a config file's.

    `lists` has the typed values of each flag that takes several. argparse gives such a flag the
    MODEL that follows it, as in `--api-key KEY MODEL`, and then this takes it out of that list.
    """
    if len(typed) > 1:
        raise ConfigError("the model is given twice; give either MODEL or one --model")
    if typed:
        return typed[0]
    long = {flag: values for flag, values in lists.items() if len(values) > 1}
    if from_file is None and not long:
        raise ConfigError("give a MODEL: a Hugging Face name or a folder")
    if from_file is None and len(long) == 1:
        return next(iter(long.values())).pop()
    likely = [values for values in long.values() if "/" in values[-1] or os.path.isdir(values[-1])]
    if from_file is not None and not likely:
        return from_file
    # Only a folder overrides the file: a name or a key may have a slash too.
    if len(likely) == 1 and (from_file is None or os.path.isdir(likely[0][-1])):
        return likely[0].pop()
    flags = " or ".join(long)
    raise ConfigError(f"can't tell whether {flags} ends with MODEL; give MODEL before the flags")
