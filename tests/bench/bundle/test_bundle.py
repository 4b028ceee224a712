import os
import random
import subprocess
import sys
import tarfile

import pytest

from gpubench.bench.bundle import archive, sources, workload
from gpubench.errors import GpubenchError
from gpubench.harness.spec.request import Request
from gpubench.infra.clouds.runpod import RunPod
from gpubench.infra.config import names
from gpubench.infra.rental import store
from tests.bench.helpers import commit, git, write, write_pack


def build(tmp_path, keys=(), ref=None, **flags):
    request = Request(**{flag: str(value) for flag, value in flags.items()})
    return archive.build(
        request, request.plan(), tmp_path / "out.tar.gz", tmp_path / "mine" / "results", list(keys), ref
    )


def contents(made, under="user/mine/"):
    with tarfile.open(made.path) as tar:
        return {
            each.name.removeprefix(under): tar.extractfile(each).read() for each in tar if each.name.startswith(under)
        }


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


def test_the_harness_runs_from_the_bundle_alone(tmp_path):
    with tarfile.open(build(tmp_path, pack=write_pack(tmp_path / "mine")).path) as tar:
        assert all(member.isfile() for member in tar)
    subprocess.run(["tar", "-xzf", tar.name, "-C", tmp_path], check=True)
    # -S hides the installed product, and every library with it.
    code = "import gpubench.bench.pod.agent, gpubench.bench.pod.runner, harness, gpubench.packs as p; print(p.__file__)"
    found = subprocess.run([sys.executable, "-S", "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert found.stdout.startswith(str(tmp_path)), found.stderr
    assert (tmp_path / "gpubench" / "constraints.txt").is_file()


def test_secrets_stay_here(tmp_path):
    pack = write_pack(tmp_path / "mine")
    private = "-----BEGIN OPENSSH PRIVATE KEY-----\r\nb3BlbnNzaA==\n"
    secrets = {
        ".env": "A=1",
        "sub/.ENV.local": "A=1",
        "prod.env": "",
        ".env-prod": "",
        "tls.pem": "",
        "id_ed25519": "",
        "deploy": private,
    }
    write(pack, secrets | {".ssh/config": "", "notes.txt": "key: rpa_RECOGNISABLE", "environment.cu": "kept"})
    write(tmp_path, {".aws/config": "secret"})
    (pack / "innocent").symlink_to(tmp_path / ".aws" / "config")
    made = build(tmp_path, keys=["rpa_RECOGNISABLE"], pack=pack)
    assert set(contents(made)) == {"pack.toml", "environment.cu"}
    assert len(made.secrets) == len(secrets) + 3


@pytest.mark.parametrize("seed", range(8))
def test_it_ignores_what_git_ignores(tmp_path, seed):
    rng = random.Random(seed)
    pack = write_pack(tmp_path / "mine")
    folders, files = ["", "build/", "src/", "src/build/", "src/gen/"], ["a.o", "b.o", "k.cu", "main", "é b.txt"]
    rules = ["*.o", "!b.o", "build/", "/main", "main", "gen", "src/*.cu", "**/k.cu", "!k.cu", "é*", "/build", "# main"]
    write(pack, {folder + name: "" for folder in folders for name in files})
    for folder in (tmp_path, pack, pack / "src"):
        (folder / ".gitignore").write_bytes(("\ufeff" + "\r\n".join(rng.sample(rules, 3))).encode())
    git(tmp_path, "init")
    expected = git(pack, "ls-files", "-z", "--others", "--exclude-standard").strip("\0").split("\0")
    assert set(contents(build(tmp_path, pack=pack))) == set(expected)


def test_an_allow_list_lets_through_what_git_lets_through(tmp_path):
    pack, rng = write_pack(tmp_path / "p"), random.Random(2)
    files = ["main.sh", "secrets.yaml", "a b", "p.toml"]
    write(pack, {folder + name: "" for folder in ("", "src/", "src/p/", "build/") for name in files})
    git(tmp_path, "init")
    lists = ["/* !/p /p/* !/p/main.sh !/p/pack.toml", "* !*/ !*.sh !*.toml", "p/** !p/**/ !*.toml", "build/ !/p", ""]
    globs = [
        "*",
        "*/",
        "/*",
        "src",
        "src/",
        "/src/*",
        "**/src/**",
        "p/*/",
        "p",
        "*.yaml",
        "*.sh ",
        r"a\ b",
        "**/p/*.sh",
    ]
    compared = 0
    for round_ in range(100):
        for folder in (tmp_path, pack, pack / "src"):
            lines = lists[round_ % len(lists)].split() if folder == tmp_path else []
            lines += [rng.choice(["", "!"]) + glob for glob in rng.sample(globs, 0 if round_ < 5 else rng.randrange(3))]
            write(folder, {".gitignore": "\n".join(lines)})
        expected = set(git(pack, "ls-files", "-z", "--others", "--exclude-standard").strip("\0").split("\0"))
        if "pack.toml" in expected:
            selection = sources.Selection(tmp_path / "results")
            selection.add(pack, "", inherit_ignores=True)
            assert set(selection.files) == expected, round_
            compared += 1
    assert compared > 60


@pytest.mark.parametrize("rules", ["*", "/*", "scratch/**", "*\n!*/", "*\n!*.toml", "mine/"])
def test_a_pack_that_git_ignores_goes_without_what_other_lines_ignore(tmp_path, rules):
    pack = write_pack(tmp_path / "scratch" / "mine")
    write(tmp_path, {".git/HEAD": "", ".gitignore": f"{rules}\n*.yaml", "scratch/mine/k.cu": ""})
    write(pack, {"secrets.yaml": ""})
    selection = sources.Selection(tmp_path / "results")
    selection.add(pack, "", inherit_ignores=True)
    assert set(selection.files) == {"pack.toml", "k.cu"}


def test_a_pack_inside_an_ignored_folder_still_goes(tmp_path):
    git(tmp_path, "init")
    write(tmp_path, {".gitignore": "scratch/\n"})
    assert set(contents(build(tmp_path, pack=write_pack(tmp_path / "scratch" / "mine")))) == {"pack.toml"}


def test_a_pack_whose_manifest_would_stay_behind_is_refused_here(tmp_path):
    pack = write_pack(tmp_path / "mine", run="KEY=rpa_RECOGNISABLE ./main")
    with pytest.raises(GpubenchError, match="holds a key"):
        build(tmp_path, keys=["rpa_RECOGNISABLE"], pack=pack)
    write(pack, {".gitignore": "*.toml"})
    with pytest.raises(GpubenchError, match="ignores it"):
        build(tmp_path, pack=pack)


def test_results_and_environments_are_not_sources(tmp_path):
    pack = write_pack(tmp_path / "mine")
    write(pack, {"results/local/x/run.json": "{}", "env/pyvenv.cfg": "", "__pycache__/a.pyc": ""})
    assert set(contents(build(tmp_path, pack=pack))) == {"pack.toml"}


def test_links_become_files_and_loops_end(tmp_path):
    pack = write_pack(tmp_path / "mine")
    write(tmp_path, {"common/util.h": "shared"})
    (pack / "include").symlink_to("../common")
    (pack / "loop").symlink_to(".")
    (pack / "dangling").symlink_to("nowhere")
    os.mkfifo(pack / "pipe")
    found = contents(build(tmp_path, pack=pack))
    assert set(found) == {"pack.toml", "include/util.h"}
    assert found["include/util.h"] == b"shared"


def test_a_folder_past_the_limit_is_refused_before_anything_is_written(tmp_path):
    pack = write_pack(tmp_path / "mine")
    with (pack / "weights.bin").open("wb") as file:
        file.truncate(sources.MAX_BYTES * 100)
    with pytest.raises(GpubenchError, match=r"256 MiB.*weights\.bin"):
        build(tmp_path, pack=pack)
    assert not (tmp_path / "out.tar.gz").exists()


def test_make_never_takes_a_stale_binary_for_fresh(tmp_path):
    pack = write_pack(tmp_path / "mine")
    write(pack, {"main.c": "", "main": "\x7fELF stale"})
    with tarfile.open(build(tmp_path, pack=pack).path) as tar:
        assert tar.getmember("user/mine/main").mtime < tar.getmember("user/mine/main.c").mtime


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


def test_another_commit_brings_its_own_sources_and_packages(tmp_path):
    pack = write_pack(tmp_path / "repo" / "mine", top='pip = ["old"]')
    write(pack, {"k.cu": "old"})
    head = commit(tmp_path / "repo")
    committed = build(tmp_path, pack=pack)
    write_pack(pack, top='pip = ["new"]')
    write(pack, {"k.cu": "new", "added.cu": ""})

    before = build(tmp_path, pack=pack, ref="HEAD")
    assert (before.sha256, before.commit, before.dirty) == (committed.sha256, head, False)
    assert before.packages("pip") == ["old"]
    with pytest.raises(GpubenchError, match="no commit '--nope'"):
        build(tmp_path, pack=pack, ref="--nope")
    with pytest.raises(GpubenchError, match="is not in HEAD"):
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
    found = contents(build(tmp_path, pack=pack, ref="HEAD"))
    del found["pack.toml"]
    assert found == dict.fromkeys(["include/util.h", "include/deep.h", "lib/r.sh"], b"old")


def test_a_pack_in_an_ignored_folder_keeps_the_other_rules_and_claims_no_commit(tmp_path):
    pack = write_pack(tmp_path / "repo" / "experiments" / "mine")
    write(tmp_path / "repo", {".gitignore": "experiments/\n*.secret\n", "experiments/mine/db.secret": ""})
    commit(tmp_path / "repo")
    made = build(tmp_path, pack=pack)
    assert (set(contents(made)), made.commit) == ({"pack.toml"}, None)


def test_the_key_that_rented_a_pod_stays_here_in_a_shell_without_it(tmp_path, monkeypatch):
    key = "rpa_" + "A1b2" * 11
    with monkeypatch.context() as other_shell:
        other_shell.setenv("RUNPOD_API_KEY", key)
        attempt = store.Attempt(name="", cloud="runpod", key_id=RunPod().key_id, created=0, deadline=0)
    lease = store.create(names.new_tag("h100"), "h100", tmp_path)
    with lease.editing():
        lease.attempts.append(attempt)
    pack = write_pack(tmp_path / "mine")
    write(pack, {"token": key, "a.sh": f"K=${{K:-{key}}}", "b.py": f"é = '{key}'", "sums.txt": "0f" * 32})
    with workload.prepared(Request(pack=str(pack)), tmp_path) as work:
        assert set(contents(work.bundle)) == {"pack.toml", "sums.txt"}
    request = Request(pack=str(pack), set=(f"TOKEN={key}",))
    with pytest.raises(GpubenchError, match="Take the key out"), workload.prepared(request, tmp_path):
        pass


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("export RUNPOD_API_KEY=rpa_0123456789abcdef", True),
        ('os.environ["VAST_API_KEY"] = "0123456789abcdef"', True),
        ('{"GPUBENCH_UPLOAD_KEY": "0123456789-abcdef"}', True),
        ("ENV VAST_API_KEY 0123456789abcdef", True),
        ("K=${RUNPOD_API_KEY:-rpa_0123456789abcdef}", True),
        ("export RUNPOD_API_KEY=your_api_key_here", False),
        ("export RUNPOD_API_KEY=$KEY_OF_ACCOUNT_2", False),
        ("VAST_API_KEY = read_from_s3_bucket()", False),
        ("RC5_KEY=0123456789abcdef", False),
    ],
)
def test_a_key_that_nothing_here_knows_is_told_by_its_variable(line, secret):
    assert sources.holds_secret(line.encode(), []) == secret


def test_a_flag_may_not_carry_an_account_key(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNPOD_API_KEY", "rpa_0123456789abcdef")
    request = Request(pack=str(write_pack(tmp_path / "mine")), set=("TOKEN=rpa_0123456789abcdef",))
    with pytest.raises(GpubenchError, match="Take the key out"), workload.prepared(request, tmp_path):
        pass
