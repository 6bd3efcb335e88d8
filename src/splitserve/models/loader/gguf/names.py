"""What GGUF files' names say: which are parts of one model, and how each model is quantised."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from splitserve.errors import ModelError

_PART = re.compile(r"-(\d{5})-of-(?!00000)(\d{5})(?=\.gguf$)", re.IGNORECASE)
# A vision or audio tower, layers for multi-token prediction, a quantiser's statistics, or hidden.
_NOT_A_MODEL = re.compile(r"mmproj|^mtp-|^imatrix|imatrix\.gguf$|^\.", re.IGNORECASE)
_QUANT = re.compile(
    r"(?<![a-z\d])(?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32)|(?:MX|NV)FP4)(?:_[a-z\d]+)*(?![a-z\d])",
    re.IGNORECASE,
)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def parts_of(path: Path) -> list[Path]:
    """All the files of the model that `path` is any part of, in order."""
    if not (part := _PART.search(path.name)):
        return [path]
    numbers = range(1, int(part[2]) + 1)
    return [path.with_name(_PART.sub(rf"-{n:05}-of-\2", path.name)) for n in numbers]


def models_among(files: Iterable[str]) -> dict[str, str]:
    """Each model's first file, by the shortest name that tells it from the others."""
    by_stem: dict[str, str] = {}
    for file in sorted(filter(is_gguf, files)):  # so a whole file wins over a split copy
        path = PurePosixPath(file)
        if not (_NOT_A_MODEL.search(path.name) or path.is_absolute() or ".." in path.parts):
            by_stem[_stem(file)] = _PART.sub(r"-00001-of-\2", file)
    quants = {stem: [stem, *_QUANT.findall(stem)][-1].upper() for stem in by_stem}
    counts = Counter(quants.values())
    is_enough = {stem: _QUANT.search(stem) and counts[quants[stem]] == 1 for stem in by_stem}
    return {quants[stem] if is_enough[stem] else stem: file for stem, file in by_stem.items()}


def find_quant(files: Iterable[str], quant: str) -> str | None:
    """The first file of the model that `quant` names. A file's own name will do too."""
    models, wanted = models_among(files), _stem(quant).upper()
    by_name = {_stem(file).upper(): file for file in models.values()}
    by_name |= {name.upper(): file for name, file in models.items()}
    return by_name.get(wanted) or by_name.get(f"UD-{wanted}")


def no_such_quant(repository: str, files: Iterable[str], quant: str) -> ModelError:
    if not (choices := sorted(models_among(files))):
        return ModelError(f"{repository} has no model in GGUF; leave out :{quant}")
    fault = f"has no one GGUF model named {quant!r}" if quant else "holds GGUF files"
    return ModelError(
        f"{repository} {fault}; give {repository}:QUANT, with one of {', '.join(choices)}"
    )


def _stem(file: str) -> str:
    return _PART.sub("", file)[: -len(".gguf")] if is_gguf(file) else file
