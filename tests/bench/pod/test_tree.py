import io
import os
import random
import time

import pytest

from gpubench.bench.bundle.archive import Archive
from gpubench.bench.pod.store import Store, checksum
from gpubench.bench.pod.tree import Tree
from gpubench.errors import GpubenchError


def upload(store, files):
    """A text that starts with `->` is a link. Returns the pages."""
    pieces = {checksum(text.encode()): text.encode() for text in files.values()}
    entries = {
        name: ("link", [text[2:]]) if text.startswith("->") else ("file", [checksum(text.encode())])
        for name, text in files.items()
    }
    pages = Archive(entries, {}).pages
    store.receive(io.BytesIO(b"".join(b"%b %d\n%b" % (n.encode(), len(d), d) for n, d in (pieces | pages).items())))
    return list(pages)


def sources(tree):
    paths = [path for path in tree.folder.glob("user/**/*") if path.is_symlink() or path.is_file()]
    return {
        str(path.relative_to(tree.folder)): f"->{path.readlink()}" if path.is_symlink() else path.read_text()
        for path in paths
    }


@pytest.fixture
def pod(tmp_path):
    return Store(tmp_path), Tree(tmp_path / "tree")


def test_any_version_follows_any_other_whatever_a_job_did(pod):
    (store, tree), rng, before = pod, random.Random(1), ({}, None)
    for _ in range(150):
        names = {f"user/{top}{rng.choice(['', '/x', '/x/y'])}" for top in rng.sample("abc", rng.randint(1, 3))}
        files = before[0] if rng.random() < 0.3 and before[0] else {n: rng.choice(["1", "2", "->z"]) for n in names}
        version = tree.update(store, upload(store, files))
        assert sources(tree) == files
        assert (version == before[1]) == (files == before[0])
        before, victim = (files, version), tree.folder / rng.choice(sorted(files))
        victim.unlink()
        rng.choice([victim.touch, lambda: None])()


def test_what_jobs_made_stays_and_make_sees_what_changed(pod):
    store, tree = pod
    files = {"user/a.c": "1", "user/b.c": "1", "user/stale": "\x7fELF"}
    tree.update(store, upload(store, files))
    (tree.folder / "user/a.o").touch()
    os.link(tree.folder / "user/a.c", result := tree.folder / "result")
    first = {name: (tree.folder / name).stat().st_mtime_ns for name in [*files, "user/a.o"]}
    tree.update(store, upload(store, files | {"user/a.c": "2"}))
    second = {name: (tree.folder / name).stat().st_mtime_ns for name in first}
    assert [name for name in first if first[name] != second[name]] == ["user/a.c"]
    assert second["user/a.c"] > second["user/a.o"] and second["user/stale"] < second["user/b.c"]
    assert second["user/a.c"] // 10**9 != first["user/a.c"] // 10**9
    assert result.read_text() == "1"


def test_a_patch_by_the_set_up_stays_until_an_edit_and_is_then_made_again(pod):
    store, tree = pod
    files = {"user/patched": "original", "user/other": "1"}
    tree.update(store, upload(store, files))
    (tree.folder / "user/patched").write_text("by the set-up")
    (tree.marks / "setup").touch()
    tree.update(store, upload(store, files))
    assert (sources(tree)["user/patched"], len(os.listdir(tree.marks))) == ("by the set-up", 1)
    tree.update(store, upload(store, files | {"user/other": "2"}))
    assert (sources(tree)["user/patched"], os.listdir(tree.marks)) == ("original", [])


def test_a_damaged_piece_is_asked_for_again_and_an_unused_one_is_dropped(pod):
    store, tree = pod
    old, new = upload(store, {"user/a": "old"}), upload(store, {"user/a": "new"})
    store.prune(set(new), time.time() - 60)
    assert store.missing(old) == []
    store.prune(set(new), time.time() + 60)
    assert (store.missing(old), store.missing(new)) == (old, [])
    (store.folder / checksum(b"new")).write_text("")
    with pytest.raises(GpubenchError, match="damaged"):
        tree.update(store, new)
    assert store.missing(new) == [checksum(b"new")]
    tree.update(store, upload(store, {"user/a": "new"}))
    assert sources(tree) == {"user/a": "new"}
