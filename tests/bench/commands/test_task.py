"""What the decorator does for every task."""

import shlex

import pytest
from invoke.collection import Collection
from invoke.parser.context import to_flag

from gpubench.bench.cli import Gpubench
from gpubench.bench.commands.task import task as make_task
from gpubench.bench.tasks import namespace
from tests.bench.helpers import fab
from tests.infra.support import task

VALUE_FLAGS = [
    (name, to_flag(each.name))
    for name, made in namespace.tasks.items()
    for each in made.get_arguments()
    if each.kind in (str, list) and each.name != "label"
]


@pytest.mark.parametrize("value", ["", " "])
def test_an_empty_value_never_means_the_default(tmp_path, monkeypatch, value):
    monkeypatch.chdir(tmp_path)
    assert ("down", "--stack") in VALUE_FLAGS
    for name, flag in VALUE_FLAGS:
        others = [f"{each}=x" for each in map(to_flag, namespace.tasks[name].positional) if each != flag]
        assert f"{flag} is empty" in task(name, *others, flag, value, code=2)


def test_help_is_no_positional_argument(checkout):
    assert "--fail-if-slower" in fab(checkout, "compare", "--help")


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("run --stacks local pytest -q", 1, "No idea what 'pytest' is! Put a command of your own after `--`"),
        ("run --stacks local check", 1, "run takes no word 'check'"),
        ("run --stacks local -w", 1, "run has no flag --warn-only"),
        ("-T 5 run --stacks local", 1, "run has no flag --command-timeout"),
        ("run --stacks local --stacks=h100", 2, "--stacks is given 2 times"),
        ("run --stacks local --", 2, "is empty"),
        ("run --stacks local -- ''", 2, "is empty"),
        ("run --stacks local --suite device -- pytest", 2, "not both"),
        ("down -- h100", 2, "down takes no command"),
        ("ssh --command ls -- pwd", 2, "not both"),
    ],
)
def test_a_word_that_is_not_understood_is_refused(tmp_path, monkeypatch, line, code, message):
    monkeypatch.chdir(tmp_path)
    assert message in task(*shlex.split(line), code=code)
    assert not list(tmp_path.iterdir())


def test_the_words_after_two_dashes_arrive_as_typed():
    words, got = ("python", "-c", "print('a  b', \"$HOME\")", "", "--", "--help", "--label=x"), []

    def probe(c, request):
        got.append(request)

    Gpubench(namespace=Collection(make_task(probe))).run(["gpubench", "probe", "--env", "A=b=c", "--", *words])
    assert [(each.command, each.env, each.label) for each in got] == [(words, ("A=b=c",), None)]
