"""The version covers every byte, and a read that overlaps a change is refused."""

import os
import shutil

import pytest

from splitserve.errors import ModelError
from splitserve.models.loader import version
from splitserve.models.loader.source import find_model
from splitserve.models.loader.version import read_unchanged, weights_version


def version_of(folder, **options):
    return weights_version(find_model(folder, **options))


def flip_a_bit(path, offset=-2):
    """In place, and with the old times put back, as `cp -p` and `rsync --inplace` do."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_END)
        [byte] = file.read(1)
        file.seek(offset, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_it(path):
    flip_a_bit(new := shutil.copy2(path, path.with_name("new")))
    os.replace(new, path)


CHANGES = [flip_a_bit, replace_it, os.unlink, lambda path: os.truncate(path, 1000)]


def test_a_copy_has_the_same_version_and_any_change_that_matters_gives_another(
    llama, tiny_llama, monkeypatch
):
    monkeypatch.setattr(version, "_READ_BYTES", 100_000)
    llama.configure(transformers_version="0")
    versions = [version_of(llama.path), version_of(llama.path, dummy_weights=True)]
    assert versions[0] == version_of(tiny_llama)
    llama.configure(rms_norm_eps=0.1)
    versions.append(version_of(llama.path))
    for shard in llama.shard():
        for offset in (-2, -shard.stat().st_size // 2):
            flip_a_bit(shard, offset)
            versions.append(version_of(llama.path))
    assert len(set(versions)) == len(versions)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_before_or_during_a_read_is_refused(llama, change):
    source = find_model(llama.path)
    original = weights_version(source)
    with pytest.raises(ModelError, match="the checkpoint changed"):
        read_unchanged(source, None, lambda: change(llama.weights))
    for expected in (None, original):
        with pytest.raises(ModelError, match="the checkpoint changed"):
            read_unchanged(source, expected, lambda: pytest.fail("it read the new file"))


def test_an_error_from_a_read_is_put_down_to_a_change_only_if_there_was_one(llama):
    source = find_model(llama.path)
    with pytest.raises(ZeroDivisionError):
        read_unchanged(source, None, lambda: 1 / 0)
    with pytest.raises(ModelError, match="the checkpoint changed while it was loading"):
        read_unchanged(source, None, lambda: flip_a_bit(llama.weights) or 1 / 0)


def test_the_same_bytes_written_again_are_no_change(llama):
    source = find_model(llama.path)
    original = weights_version(source)
    llama.weights.write_bytes(llama.weights.read_bytes())
    assert read_unchanged(source, original, lambda: "read") == ("read", original)


def test_a_large_checkpoint_is_hashed_once_until_it_is_written(llama, tmp_path, monkeypatch):
    hashed, sha256 = [], version._sha256
    monkeypatch.setattr(version, "_sha256", lambda *given: hashed.append(1) or sha256(*given))
    monkeypatch.setattr(version, "_MIN_CACHED_BYTES", 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    original = version_of(llama.path)
    assert (version_of(llama.path), len(hashed)) == (original, 1)
    flip_a_bit(llama.weights, -100_000)
    changed = version_of(llama.path)
    assert changed != original
    monkeypatch.setenv("XDG_CACHE_HOME", str(llama.weights))  # no folder can be made there
    assert (version_of(llama.path), len(hashed)) == (changed, 3)
