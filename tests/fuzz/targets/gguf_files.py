"""GGUF files: the bytes of a header, and the metadata and tensors that a header lists."""

import functools
import json
import os
import struct
import tempfile
from pathlib import Path

import gguf
import numpy as np

from splitserve.errors import ModelError
from splitserve.models.loader.checkpoint import open_weights
from splitserve.models.loader.gguf.header import read_header
from splitserve.models.loader.gguf.store import VOCABULARY
from testkit.checkpoints import make_model
from testkit.gguf_files import to_gguf
from tests.fuzz.harness import Target, written
from tests.fuzz.mutation import mutate_bytes, mutate_json
from tests.fuzz.targets.models import use_model
from tests.models.cases import MODELS

FAMILIES = ("llama3", "granitemoe", "gpt-oss", "deepseek", "qwen3.5-moe", "gemma4-shared-kv")
DATA = np.float32(0.5).tobytes() * (1 << 16)  # every tensor begins at its start


class UnwritableError(Exception):
    """No file could hold the document."""


@functools.cache
def documents():
    found = []
    for name in FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            model_type, keys = MODELS[name]
            make_model(folder, model_type, fused=True, **keys)
            path = to_gguf(folder, ["Q4_0", "F16"]).write(Path(folder, "model.gguf"))
            metadata, tensors = read_header(path)
        metadata |= {key: metadata[key][:2] for key in VOCABULARY if key in metadata}
        kinds = gguf.GGMLQuantizationType
        # As text, so that most changes are to the metadata.
        listed = {n: " ".join(map(str, (int(kinds[t.type]), *t.shape))) for n, t in tensors.items()}
        found.append(json.dumps([metadata, listed]).encode())
    return found


def header_of(document):
    writer = gguf.GGUFWriter(None, "")

    def packed(value, with_type=False):
        kind = gguf.GGUFValueType.get_type(value)
        return writer._pack_val(value, kind, with_type)

    try:
        metadata, tensors = json.loads(document)
        parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(metadata))]
        parts += [packed(key) + packed(value, True) for key, value in metadata.items()]
        for name, text in tensors.items():
            kind, *shape = map(int, text.split())
            layout = f"<I{len(shape)}QIQ"
            parts += [packed(name), struct.pack(layout, len(shape), *shape[::-1], kind, 0)]
    except Exception as error:
        raise UnwritableError(repr(error)) from None
    return b"".join(parts)


def read_file(header, folder):
    path = written(folder, "model.gguf", header + bytes(-len(header) % 32) + DATA)
    os.truncate(path, 1 << 20)
    weights = open_weights(use_model(path, dummy_weights=False))
    for weight in weights.spec.weights():
        if weight.layer in (None, 1) and weight.name != "log_rate":
            weight = weight.expert(0) if weight.experts else weight
            with np.errstate(all="ignore"):
                assert len(weights.floats(weight)) == len(weight.outputs)


def read_document(document, folder):
    read_file(header_of(document), folder)


TARGETS = {
    "gguf-header": Target(
        lambda: list(map(header_of, documents())), mutate_bytes, read_file, ModelError, 150
    ),
    "gguf-model": Target(documents, mutate_json, read_document, (ModelError, UnwritableError), 150),
}
