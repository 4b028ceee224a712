import os
import random
import subprocess
import sys

import pytest

from gpubench.bench.bundle import sources, workload
from gpubench.errors import GpubenchError
from gpubench.harness.spec.request import Request
from tests.bench.bundle.building import build, contents
from tests.bench.helpers import commit, git, write, write_pack


def test_the_same_sources_give_the_same_checksum_anywhere(tmp_path):
    first = build(tmp_path, pack=write_pack(tmp_path / "a" / "mine"))
    other = write_pack(tmp_path / "b c" / "mine")
    os.utime(other / "pack.toml", (1, 1))
    (other / "pack.toml").chmod(0o600)
    second = build(tmp_path, pack=other)
    assert (second.sha256, second.key) == (first.sha256, first.key)

    assert build(tmp_path, pack=other, label="x").key != first.key
    write(other, {"kernel.cu": "// edited"})
    assert build(tmp_path, pack=other).sha256 != first.sha256


def test_the_harness_runs_from_the_tarball_alone(tmp_path):
    pack = write_pack(tmp_path / "mine")
    tarballs = []
    for _ in range(2):
        with workload.prepared(Request(pack=str(pack)), tmp_path, keep_as=pack / "out.tar.gz"):
            tarballs.append((pack / "out.tar.gz").read_bytes())
    assert tarballs[0] == tarballs[1]
    subprocess.run(["tar", "-xzf", pack / "out.tar.gz", "-C", tmp_path], check=True)
    # -S hides the installed product, and every library with it.
    code = "import harness, gpubench.packs as p; print(p.__file__)"
    found = subprocess.run([sys.executable, "-S", "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert found.stdout.startswith(str(tmp_path)), found.stderr


def test_a_tarball_unpacked_over_the_last_runs_its_own_code(tmp_path):
    pack, tarball, there = write_pack(tmp_path / "mine"), tmp_path / "out.tar.gz", tmp_path / "there"
    there.mkdir()
    for block in ("128", "256"):
        write(pack, {"tuning.py": f"print({block})"})
        with workload.prepared(Request(pack=str(pack)), tmp_path, keep_as=tarball):
            subprocess.run(["tar", "-xzf", tarball, "-C", there], check=True)
        folder = next(there.rglob("tuning.py")).parent
        assert subprocess.check_output([sys.executable, "-c", "import tuning"], cwd=folder, text=True).strip() == block


@pytest.mark.parametrize("repository", [True, False])
def test_git_says_what_is_ignored_wherever_the_rule_stands(tmp_path, home, repository):
    pack = write_pack(tmp_path / "mine")
    write(pack, dict.fromkeys(["global.txt", "local.txt", "a.o", "src/b.o", "src/é b.cu"], ""))
    write(home, {".config/git/ignore": "global.txt"})
    (pack / ".gitignore").write_bytes("\ufeff*.o\r\n!src/b.o\r\n".encode())
    if repository:
        git(tmp_path, "init")
        write(tmp_path, {".git/info/exclude": "local.txt"})
    kept = {".gitignore", "pack.toml", "src/b.o", "src/é b.cu"}
    assert set(contents(build(tmp_path, pack=pack))) == kept | (set() if repository else {"local.txt"})


def test_without_git_only_a_folder_that_ignores_nothing_goes(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    pack = write_pack(tmp_path / "mine")
    assert set(contents(build(tmp_path, pack=pack))) == {"pack.toml"}
    write(pack, {"sub/.gitignore": "private"})
    with pytest.raises(GpubenchError, match="is not installed"):
        build(tmp_path, pack=pack)


def test_a_repository_that_git_cannot_read_is_not_sent_unfiltered(tmp_path):
    write(tmp_path, {".git": "gitdir: /nowhere"})
    with pytest.raises(GpubenchError, match="Git cannot read"):
        build(tmp_path, pack=write_pack(tmp_path / "mine"))


def test_a_command_takes_its_repository_with_submodules_and_counts_what_is_untracked(tmp_path):
    repo = tmp_path / "mine"
    write(repo, {"a.py": "12345", "gone.py": "", "lib/k.cu": "", "lib/.gitignore": "*.o", "lib/k.o": ""})
    write(repo, {".gitignore": "build/", "build/bench": "", "tests/t.py": ""})
    commit(repo / "lib")
    commit(repo)
    (repo / "gone.py").unlink()
    write(repo, {"new.py": "", "lib/new.cu": ""})
    with workload.prepared(Request(command=("pytest",), folder=str(repo / "tests")), repo) as work:
        names = {"a.py", "new.py", ".gitignore", "tests/t.py", "lib/k.cu", "lib/new.cu", "lib/.gitignore"}
        assert set(contents(work.bundle)) == names
        assert (work.root, work.file_count, work.untracked, work.size_bytes, work.notices()) == (repo, 7, 2, 14, [])
        assert work.bundle.argv == ["--folder=user/mine/tests", "--root=user/mine", "--", "pytest"]
    ignored = build(tmp_path, command=("./bench",), folder=repo / "build")
    assert ignored.archive.entries["user/mine/build"] == ("folder", [])
    assert "ignored by git" in ignored.left_out[str(repo / "build")]
    assert "build/bench" in contents(build(tmp_path, command=("./bench",), folder=repo / "build", include=("bench",)))


def test_the_home_folder_never_goes(tmp_path, home):
    write(home, {".gitignore": "*", "diary.txt": "", "mine/a.py": ""})
    git(home, "init")
    (home / "mine" / "up").symlink_to(home)
    assert set(contents(build(tmp_path, command=("true",), folder=home / "mine"))) == {"a.py"}
    for flags in ({"pack": write_pack(home / "mine", top='root = ".."')}, {"command": ("true",), "folder": home}):
        with pytest.raises(GpubenchError, match="home folder"):
            build(tmp_path, **flags)
    for pattern in ("../diary.txt", "up"):
        with pytest.raises(GpubenchError, match="lies outside"):
            build(tmp_path, command=("true",), folder=home / "mine", include=(pattern,))


def test_an_edit_changes_one_page_and_at_most_two_pieces_of_a_large_file(tmp_path):
    pack, rng = write_pack(tmp_path / "mine"), random.Random(1)
    lines = [rng.randbytes(rng.randrange(40)).hex() for _ in range(50_000)]
    before = None
    for _ in range(6):
        lines.insert(rng.randrange(len(lines)), "an edit")
        write(pack, {"table.h": "\n".join(lines)})
        archive = build(tmp_path, pack=pack).archive
        if before:
            assert len(archive.pages.keys() - before.pages.keys()) == 1
            assert 1 <= len(archive.pieces.keys() - before.pieces.keys()) <= 2
        before = archive


def test_what_goes_is_what_was_checked(tmp_path, monkeypatch):
    monkeypatch.setattr("gpubench.bench.bundle.contents.SETTLED_NS", 0)
    pack = write_pack(tmp_path / "mine")
    write(pack, {"k.cu": "checked"})
    unsaved = build(tmp_path, pack=pack)
    with workload.prepared(Request(pack=str(pack)), tmp_path) as work:
        times = (pack / "k.cu").stat()
        write(pack, {"k.cu": "changed"})
        os.utime(pack / "k.cu", ns=(times.st_atime_ns, times.st_mtime_ns))
        assert contents(work.bundle)["k.cu"] == b"checked"
    with pytest.raises(GpubenchError, match=r"k\.cu changed while"):
        contents(unsaved)
    assert contents(build(tmp_path, pack=pack))["k.cu"] == b"changed"


@pytest.mark.parametrize("rules", ["*", "/*", "scratch/**", "*\n!*/", "*\n!*.toml", "mine/"])
def test_a_pack_that_git_ignores_goes_without_what_other_lines_ignore(tmp_path, rules):
    pack = write_pack(tmp_path / "scratch" / "mine")
    git(tmp_path, "init")
    write(tmp_path, {".gitignore": f"{rules}\n*.yaml\n/scratch/mine/private", "scratch/mine/k.cu": ""})
    write(pack, {"config.yaml": "", "private": ""})
    assert set(contents(build(tmp_path, pack=pack))) == {"pack.toml", "k.cu"}


def test_a_pack_whose_manifest_would_stay_behind_is_refused_here(tmp_path):
    pack = write_pack(tmp_path / "mine", run="RUNPOD_API_KEY=0123456789abcdef ./main")
    with pytest.raises(GpubenchError, match="holds a cloud account"):
        build(tmp_path, pack=pack)
    write(pack, {".gitignore": "*.toml"})
    with pytest.raises(GpubenchError, match="ignores it"):
        build(tmp_path, pack=pack)


def test_our_runs_and_environments_are_not_sources(tmp_path):
    pack = write_pack(tmp_path / "mine")
    write(pack, {"results/local/20270102T120000Z/run.json": "{}", "results/results.md": "", "results/theirs.csv": ""})
    write(pack, {"env/pyvenv.cfg": "", "env/lib/a.py": "", "__pycache__/a.pyc": ""})
    assert set(contents(build(pack, pack=pack))) == {"pack.toml", "results/theirs.csv"}


def test_a_link_stays_a_link_inside_and_is_followed_out_only_from_a_pack(tmp_path):
    pack = write_pack(tmp_path / "mine")
    write(tmp_path, {"common/util.h": "shared", "mine/.gitignore": "private", "mine/private": ""})
    for name, target in {"include": "../common", "loop": ".", "dangling": "../no", "alias": pack / "private"}.items():
        (pack / name).symlink_to(target)
    os.mkfifo(pack / "pipe")
    found = contents(build(tmp_path, pack=pack))
    assert set(found) == {"pack.toml", ".gitignore", "include/util.h", "alias", "loop"}
    assert (found["include/util.h"], found["alias"]) == (b"shared", "private")

    bare = {"command": ("true",), "folder": pack}
    assert list(build(tmp_path, **bare).left_out) == [str(pack / "include")]
    assert "include/util.h" in contents(build(tmp_path, **bare, include=("include",)))


def test_an_upload_past_the_limit_is_refused_with_its_largest_files(tmp_path, monkeypatch):
    pack = write_pack(tmp_path / "mine")
    for name, size in (("a.bin", sources.MAX_BYTES), ("weights.bin", sources.MAX_BYTES * 100)):
        with (pack / name).open("wb") as file:
            file.truncate(size)
    with pytest.raises(GpubenchError, match=r"256 MiB.*\n.*25,600.0 MiB .*weights\.bin\n.*a\.bin"):
        build(tmp_path, pack=pack)
    write(pack, {".gitignore": "*.bin"} | {f"data/{number}": "" for number in range(300)})
    monkeypatch.setattr(sources, "MAX_FILES", 300)
    with pytest.raises(GpubenchError, match=r"fullest folders:\n +300  mine/data"):
        build(tmp_path, pack=pack)


def test_a_users_suite_keeps_its_relative_paths(tmp_path):
    write_pack(tmp_path / "kernels" / "mine")
    write(tmp_path, {"suites/s.toml": 'name = "s"\n[[stage]]\nname = "raw"\npacks = ["../kernels/mine"]'})
    made = build(tmp_path, suite=tmp_path / "suites" / "s.toml")
    assert made.argv == ["--suite=user/suites/s.toml"]
    assert set(contents(made, "user/")) == {"suites/s.toml", "kernels/mine/pack.toml"}

    write(tmp_path, {"suites/s.toml": f'name = "s"\n[[stage]]\nname = "raw"\npacks = ["{tmp_path}/kernels/mine"]'})
    with pytest.raises(GpubenchError, match=r"Write it as '\.\./kernels/mine'"):
        build(tmp_path, suite=tmp_path / "suites" / "s.toml")


def test_it_names_the_commit_and_whether_the_tree_was_dirty(tmp_path):
    pack = write_pack(tmp_path / "repo" / "mine")
    assert build(tmp_path, pack=pack).commit is None
    head = commit(tmp_path / "repo")
    clean = build(tmp_path, pack=pack)
    write(pack, {"new.cu": ""})
    dirty = build(tmp_path, pack=pack)
    assert [(clean.commit, clean.dirty), (dirty.commit, dirty.dirty)] == [(head, False), (head, True)]
    write(tmp_path / "repo", {".git/info/exclude": "new.cu"})
    assert [build(tmp_path, pack=pack, include=each).dirty for each in ((), ("new.cu",))] == [False, True]


def test_another_commit_brings_its_own_sources_and_packages(tmp_path):
    pack = write_pack(tmp_path / "repo" / "mine", top='pip = ["old"]')
    write(pack, {"k.cu": "old", ".gitattributes": "k.cu export-ignore"})
    write(tmp_path / "repo", {"newer/k.cu": ""})
    head = commit(tmp_path / "repo")
    committed = build(tmp_path, pack=pack)
    write_pack(pack, top='pip = ["new"]')
    write(pack, {"k.cu": "new", "added.cu": ""})

    before = build(tmp_path, pack=pack, ref="HEAD")
    assert (before.sha256, before.commit, before.dirty) == (committed.sha256, head, False)
    assert before.needs.pip == ["old"]
    assert before.tree != committed.tree
    with pytest.raises(GpubenchError, match="no commit '--nope'"):
        build(tmp_path, pack=pack, ref="--nope")
    with pytest.raises(GpubenchError, match=r"newer/pack\.toml is not in HEAD"):
        build(tmp_path, pack=write_pack(tmp_path / "repo" / "newer"), ref="HEAD")


@pytest.mark.parametrize("target", ["../../outside.h", "{tmp}/outside.h"])
def test_another_commit_never_borrows_todays_file_through_a_link(tmp_path, target):
    pack = write_pack(tmp_path / "repo" / "mine")
    write(tmp_path, {"outside.h": "today"})
    (pack / "util.h").symlink_to(target.format(tmp=tmp_path))
    commit(tmp_path / "repo")
    with pytest.raises(GpubenchError, match=r"util\.h is a link that leads out"):
        build(tmp_path, pack=pack, ref="HEAD")


def test_another_commit_brings_its_own_submodules_and_linked_files(tmp_path):
    repo, pack = tmp_path / "repo", write_pack(tmp_path / "repo" / "mine")
    write(repo, {"common/util.h": "old", "other/deep.h": "old", "mine/lib/r.sh": "old"})
    (pack / "include").symlink_to("../common")
    (repo / "common/deep.h").symlink_to("../other/deep.h")
    commit(pack / "lib")
    commit(repo)
    write(repo, {"common/util.h": "new", "other/deep.h": "new", "mine/lib/r.sh": "new"})
    commit(pack / "lib")
    with workload.prepared(Request(pack=str(pack)), repo, "HEAD") as work:
        found = contents(work.bundle)
    del found["pack.toml"]
    assert found == dict.fromkeys(["include/util.h", "include/deep.h", "lib/r.sh"], b"old")


def test_a_pack_in_an_ignored_folder_keeps_the_other_rules_and_claims_no_commit(tmp_path):
    pack = write_pack(tmp_path / "repo" / "experiments" / "mine")
    write(tmp_path / "repo", {".gitignore": "experiments/\n*.secret\n", "experiments/mine/db.secret": ""})
    commit(tmp_path / "repo")
    made = build(tmp_path, pack=pack)
    assert (set(contents(made)), made.commit) == ({"pack.toml"}, None)
