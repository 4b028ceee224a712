"""Packs, repositories and projects for the desk's tests."""

import json
import subprocess


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def write_pack(folder, run="echo 42 widgets/s", top="", build=None):
    """A command pack, which needs no device."""
    command = f"run = {json.dumps(run)}\npass = 'widgets'" + (f"\nbuild = {json.dumps(build)}" if build else "")
    metric = "name = 'rate'\npattern = '([\\d.]+) widgets/s'\nunit = 'widgets/s'"
    write(folder, {"pack.toml": f"name = 'mine'\n{top}\n[command]\n{command}\n[[metric]]\n{metric}\n"})
    return folder


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    return subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def commit(folder):
    git(folder, "init")
    git(folder, "add", "--all")
    git(folder, "commit", "--message=sources")
    return git(folder, "rev-parse", "HEAD").strip()
