"""What the decorator does for every task."""

import pytest
from invoke.parser.context import to_flag

from gpubench.bench.tasks import namespace
from tests.bench.helpers import fab
from tests.infra.support import task

VALUE_FLAGS = [
    (name, to_flag(each.name))
    for name, made in namespace.tasks.items()
    for each in made.get_arguments()
    if each.kind is str and each.name != "label"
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
