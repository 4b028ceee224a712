"""Runs the steps of action.yml as GitHub's runner would, for the few expressions that it uses."""

import json
import os
import re
import subprocess
import sys
from functools import reduce

import yaml

from tests.conftest import CHECKOUT

ACTION = yaml.safe_load((CHECKOUT / "action.yml").read_text(encoding="utf-8"))


class Job:
    """Without `install`, the gpubench that is under test stands in for the one that the Action would install."""

    def __init__(self, folder, workspace, github, event, inputs, *, name="pull_request", install=None):
        folder.mkdir()
        self.folder, self.workspace, self.install = folder, workspace, install
        self.log, self.statuses, self.uploads, self.process = "", {}, [], None
        (folder / "event.json").write_text(json.dumps(event))
        (folder / "summary.md").touch()
        self.context = {"github": {"event": event, "token": github.token}, "steps": {}}
        defaults = {key: self.expand(each.get("default", "")) for key, each in ACTION["inputs"].items()}
        assert inputs.keys() <= defaults.keys()
        self.context["inputs"] = defaults | inputs
        self.env = {
            "GITHUB_ACTION_PATH": CHECKOUT,
            "GITHUB_API_URL": github.url,
            "GITHUB_EVENT_NAME": name,
            "GITHUB_EVENT_PATH": folder / "event.json",
            "GITHUB_JOB": "gpu",
            "GITHUB_REPOSITORY": github.repository,
            "GITHUB_RUN_ID": "1",
            "GITHUB_SERVER_URL": github.url,
            "GITHUB_SHA": "0" * 40,
            "GITHUB_STEP_SUMMARY": folder / "summary.md",
            "GITHUB_WORKSPACE": workspace,
            "RUNNER_TEMP": folder,
        }

    @property
    def summary(self):
        return (self.folder / "summary.md").read_text(encoding="utf-8")

    def value(self, path):
        return reduce(lambda found, key: (found or {}).get(key), path.split("."), self.context) or ""

    def expand(self, text):
        return re.sub(r"\$\{\{ (\S+) \}\}", lambda found: self.value(found[1]), text)

    def run(self, during_measure=lambda process: None):
        for step in ACTION["runs"]["steps"]:
            terms = step["if"].split(" && ") if "if" in step else []
            sound = "always()" in terms or not any(self.statuses.values())
            if not (sound and all(self.value(term) for term in terms if term != "always()")):
                continue
            if "uses" in step:
                self.uploads.append({key: self.expand(value) for key, value in step["with"].items()})
            elif step["id"] == "install" and not self.install:
                self.context["steps"]["install"] = {"outputs": {"python": sys.executable}}
            else:
                self._shell(step, during_measure if step["id"] == "measure" else lambda process: None)
        return self

    def _shell(self, step, meanwhile):
        outputs, log = (self.folder / f"{step['id']}.{ending}" for ending in ("outputs", "log"))
        outputs.touch()
        env = (self.install if step["id"] == "install" else os.environ) | self.env | {"GITHUB_OUTPUT": outputs}
        env |= {name: self.expand(value) for name, value in step["env"].items()}
        with log.open("w") as file:
            process = subprocess.Popen(
                ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
                cwd=self.workspace / self.expand(step.get("working-directory", ".")),
                env={name: str(value) for name, value in env.items()},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
            meanwhile(process)
            self.statuses[step["id"]] = process.wait()
        self.log += log.read_text(encoding="utf-8")
        assert "Traceback" not in self.log, self.log
        found = dict(line.split("=", 1) for line in outputs.read_text().splitlines())
        self.context["steps"][step["id"]] = {"outputs": found}
