"""A second start maps its packed weights, and no state of that cache changes a result."""

import os
import shutil
import time

import pytest


@pytest.fixture
def model(make_model, tmp_path):
    folder = shutil.copytree(make_model(), tmp_path / "model")
    time.sleep(0.05)  # a file that has only just changed is not cached
    return folder


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def generate(isobit, model, cache):
    def run(*options, folder=cache):
        arguments = ["--model", model, "--prompt-ids", "1,2,3", "--max-tokens", 5, "--device", "cpu"]
        return isobit.json("generate", *arguments, *options, env={"ISOBIT_PACK_CACHE": str(folder)})

    return run


def test_a_second_start_maps_what_the_first_stored(generate, cache):
    expected = generate(folder="off")
    assert generate() == expected
    [entry] = cache.iterdir()
    assert entry.stat().st_mode & 0o077 == 0
    os.utime(entry, (1, 1))
    inode = entry.stat().st_ino
    assert generate() == expected
    assert entry.stat().st_ino == inode and entry.stat().st_mtime > 1


@pytest.mark.parametrize("options", [["--math", "x8"], ["--isa", "reference"]])
def test_another_layout_has_its_own_entry(generate, cache, options):
    generate()
    assert generate(*options) == generate(*options) == generate(*options, folder="off")
    assert len(list(cache.iterdir())) == 2


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:99] + bytes(999) + b[1098:]]
)
def test_a_damaged_entry_is_replaced(generate, cache, damage):
    expected = generate()
    [entry] = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert generate() == expected
    assert entry.read_bytes() == whole


def test_weights_changed_in_place_are_packed_again(generate, model):
    before = generate()
    weights = model / "model.safetensors"
    stat, content = weights.stat(), weights.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    weights.write_bytes(content[:start] + content[start + 64 :] + content[start : start + 64])
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    time.sleep(0.05)
    assert generate() == generate(folder="off") != before


def test_a_full_cache_loses_its_oldest_entries_and_nothing_else(generate, cache):
    cache.mkdir()
    old, recent, foreign = cache / f"{'a' * 64}.packed", cache / f"{'b' * 64}.packed", cache / "notes.packed"
    for when, path in enumerate([foreign, old, recent]):
        path.touch()
        os.truncate(path, 2**35 if path == old else 1)
        os.utime(path, (when + 1, when + 1))
    generate()
    assert not old.exists() and recent.exists() and foreign.exists()
    assert len(list(cache.iterdir())) == 3


def test_a_cache_that_cannot_be_written_is_no_error(generate, cache):
    cache.write_text("a file")
    assert generate() == generate(folder="off")
