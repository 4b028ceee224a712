"""The JSON of five well-known benchmark programs, and a plain format of ours. See docs/output.md."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from gpubench.errors import unknown
from gpubench.harness.command import numbers
from gpubench.harness.command.numbers import Number
from gpubench.harness.command.rows import Figure
from gpubench.harness.faults import Failure
from gpubench.harness.record import units

Entry = dict[str, Any]


class UnknownFormat(Failure):
    """Among a bare command's files, this one is no concern of ours."""


class Printed(float):
    """A number that remembers its last digit."""

    def __init__(self, text: str) -> None:
        self.step = numbers.of_text(text).step


class Format(NamedTuple):
    name: str
    fits: Callable[[Entry], bool]
    read: Callable[[list[Entry]], Iterable[Figure]]


def _exact(values: Iterable[Any], scale: float = 1.0) -> list[Number]:
    return [Number(float(each) * scale, 0.0) for each in values]


def _params(found: Entry | None) -> dict[str, Any]:
    return {"params": {str(key): str(value)[:200] for key, value in found.items()}} if found else {}


def _named(name: str, params: Entry) -> str:
    return " ".join([name, *(f"{key}={value}" for key, value in params.items())])


_GOOGLE_RATES = {"bytes_per_second": ("GB/s", 1e-9), "items_per_second": ("items/s", 1.0)}
_GOOGLE_OWN = re.compile(r".*_(index|time)|repetitions|threads|iterations|(bytes|items)_per_second")


def _google(documents: list[Entry]) -> Iterator[Figure]:
    for document in documents:
        repetitions = defaultdict(list)
        for entry in document["benchmarks"]:
            name = entry.get("run_name") or entry["name"]
            repetitions[name, entry.get("family_index"), entry.get("per_family_instance_index")].append(entry)
        for (name, *_), entries in repetitions.items():
            # The other aggregates, such as the deviation and the fitted complexity, are no times.
            for kind in (None, "median", "mean"):
                if chosen := [entry for entry in entries if entry.get("aggregate_name") == kind]:
                    yield from _google_rows(name, chosen)
                    break


def _google_rows(name: str, entries: list[Entry]) -> Iterator[Figure]:
    first = entries[0]
    detail = _params(dict(re.findall(r"/(\w+):([^/]+)", name)))
    time = Figure(name, unit=str(first.get("time_unit", "ns")), detail=dict(detail))
    if broken := next((entry for entry in entries if entry.get("error_occurred")), None):
        time.error = str(broken.get("error_message") or "the benchmark reported an error")
    elif first.get("skipped"):
        time.skipped = str(first.get("skip_message") or "the benchmark skipped itself")
    else:
        time.samples = _exact(entry["real_time"] for entry in entries)
        counters = (key for key, value in first.items() if isinstance(value, float) and not _GOOGLE_OWN.fullmatch(key))
        if note := ", ".join(filter(None, [first.get("label"), *(f"{key}={first[key]:g}" for key in counters)])):
            time.detail["note"] = note[:400]
    yield time
    for key, (unit, scale) in _GOOGLE_RATES.items():
        if time.samples and key in first:
            yield Figure(f"{name} {key}", "", unit, _exact((each[key] for each in entries), scale), detail=dict(detail))


# The first that a state has is its time.
_NVBENCH_TIMES = {
    "nv/cold/time/gpu/mean": "nvbench cold",
    "nv/batch/time/gpu/mean": "nvbench batch",
    "nv/cpu_only/time/cpu/mean": "nvbench cpu",
}
_NVBENCH_RATES = {
    "bw/global/bytes_per_second": ("bandwidth", "GB/s", 1e-9),
    "bw/item_rate": ("elements", "elements/s", 1.0),
}


def _nvbench(documents: list[Entry]) -> Iterator[Figure]:
    for benchmark in (each for document in documents for each in document["benchmarks"]):
        states = benchmark["states"] or []
        one_device = len({state.get("device") for state in states}) == 1
        for state in states:
            axes = re.sub(r"^Device=\d+", "", state["name"]) if one_device else state["name"]
            yield from _nvbench_rows(f"{benchmark['name']} {axes}".strip(), state)


def _nvbench_rows(name: str, state: Entry) -> Iterator[Figure]:
    detail = _params({axis["name"]: axis["value"] for axis in state.get("axis_values") or []})
    values = {
        summary["tag"]: datum["value"]
        for summary in state.get("summaries") or []
        for datum in summary.get("data") or []
        if datum["name"] in ("value", "filename")
    }
    tag = next((each for each in _NVBENCH_TIMES if each in values), None)
    if state.get("is_skipped") or not tag:
        reason = str(state.get("skip_reason") or "nvbench did not time it")
        # nvbench files an exception as a skip.
        failed = reason.startswith(("Unexpected error", "Unknown exception"))
        yield Figure(name, unit="us", error=reason if failed else None, skipped=reason, detail=detail)
        return
    detail["timer"], kind = _NVBENCH_TIMES[tag], tag.partition("/time/")[0]
    count, noise = values.get(f"{kind}/sample_size"), float(values.get(tag.replace("mean", "stdev/relative"), "nan"))
    note = {"note": f"the mean of {count} samples" + (f", ±{noise:.2%}" if noise < 1e6 else "")} if count else {}
    file = values.get(f"nv/json/bin:{kind}/sample_times")
    source = (str(file), float(values[tag])) if file else None
    yield Figure(name, "", "us", _exact([values[tag]], 1e6), detail=detail | note, samples_file=source)
    for key, (title, unit, scale) in _NVBENCH_RATES.items():
        if f"{kind}/{key}" in values:
            rate = _exact([values[f"{kind}/{key}"]], scale)
            yield Figure(f"{name} {title}", "", unit, rate, detail=dict(detail), samples_file=source)


def _pytest(documents: list[Entry]) -> Iterator[Figure]:
    entries = [entry for document in documents for entry in document["benchmarks"]]
    names = Counter(entry["name"] for entry in entries)
    for entry in entries:
        name = entry["name"] if names[entry["name"]] == 1 else entry["fullname"]
        seconds = entry["stats"].get("data") or [entry["stats"]["median"]]
        yield Figure(name, "", "us", _exact(seconds, 1e6), detail=_params(entry.get("params")))


def _hyperfine(documents: list[Entry]) -> Iterator[Figure]:
    entries = [entry for document in documents for entry in document["results"]]
    names = Counter(entry["command"] for entry in entries)
    for entry in entries:
        params = entry.get("parameters") or {}
        figure = Figure(_named(entry["command"], params if names[entry["command"]] > 1 else {}), unit="ms")
        figure.samples, figure.detail = _exact(entry.get("times") or [entry["median"]], 1e3), _params(params)
        if codes := [code for code in entry.get("exit_codes") or [] if code != 0]:
            figure.error = (
                "the command was killed" if codes[0] is None else f"the command exited with status {codes[0]}"
            )
        yield figure


_LLAMA_NO_SETTING = re.compile(r"(avg|stddev|samples|model)_\w+|test_time|n_(prompt|gen|depth)")


def _llama(entries: list[Entry]) -> Iterator[Figure]:
    keys = [key for key in entries[0] if not _LLAMA_NO_SETTING.fullmatch(key)]
    swept = [key for key in keys if any(entry.get(key) != entries[0][key] for entry in entries)]
    stems = {path: PurePosixPath(path).stem for path in {entry["model_filename"] for entry in entries}}
    for entry in entries:
        path, params = entry["model_filename"], {key: entry.get(key) for key in swept}
        test = "+".join(f"{short}{entry[key]}" for short, key in (("pp", "n_prompt"), ("tg", "n_gen")) if entry[key])
        depth = f" @ d{entry['n_depth']}" if entry.get("n_depth") else ""
        name = _named(f"{stems[path] if len(set(stems.values())) == len(stems) else path} {test}{depth}", params)
        detail = _params({key: entry[key] for key in ("model_filename", "n_prompt", "n_gen")} | params)
        yield Figure(name, "", "tokens/s", _exact(entry.get("samples_ts") or [entry["avg_ts"]]), detail=detail)


_PLAIN_TEXT = ("case", "variant", "unit", "better", "baseline", "answer", "error", "skipped")
_PLAIN_KEYS = (*_PLAIN_TEXT, "value", "samples", "params")


def _plain(entries: list[Entry]) -> Iterator[Figure]:
    """Entries of one case, variant and kind of unit are repeats."""
    figures: dict[tuple[str, str], Figure] = {}
    first_unit: dict[str, str] = {}
    for entry in map(_checked, entries):
        case, unit = _named(entry["case"], entry.get("params", {})), entry.get("unit", "")
        # A case may have both a time and a rate.
        if unit and units.factor(unit, first_unit.setdefault(case, unit)) is None:
            case = f"{case} {unit}"
        fresh = Figure(case, entry.get("variant", ""), unit, [], entry.get("better"), entry.get("baseline"))
        figure = figures.setdefault((case, fresh.variant), fresh)
        figure.detail = _params(entry.get("params"))
        for key in ("answer", "error", "skipped"):
            setattr(figure, key, entry.get(key) or getattr(figure, key))
        scale = units.factor(unit, figure.unit) or 1.0
        for value in entry.get("samples") or ([entry["value"]] if "value" in entry else []):
            figure.samples.append(Number(*(each * scale for each in _printed(value, case))))
    baselines = {figure.case: figure.baseline for figure in figures.values() if figure.baseline}
    for figure in figures.values():
        figure.baseline = baselines.get(figure.case)
        yield figure


def _printed(value: Any, case: str) -> Number:
    if isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d+)?", value):  # as a shell script may quote it
        return numbers.of_text(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise UnknownFormat(f"{case!r} has {str(value)[:80]!r} where a number should stand")
    return Number(float(value), getattr(value, "step", 1.0))


def _is_plain(entry: Entry) -> bool:
    keys = set(map(str.lower, entry))
    return "case" in keys or {"value", "unit"} <= keys


def _checked(entry: Entry) -> Entry:
    if not {"value", "samples", "error", "skipped"} & set(map(str.lower, entry)):
        raise UnknownFormat(f"an entry has no `value`, but only {', '.join(entry)[:200]}")
    entry = {key.lower(): value for key, value in entry.items() if value is not None}
    if stray := next((key for key in entry if key not in _PLAIN_KEYS), None):
        raise UnknownFormat(str(unknown("key", stray, _PLAIN_KEYS)))
    if entry.get("case", "") == "":
        raise UnknownFormat("an entry has no `case`")
    for key, kind, said in ("samples", list, "a list"), ("params", dict, "an object"):
        if not isinstance(entry.get(key, kind()), kind):
            raise UnknownFormat(f"`{key}` is not {said}")
    entry |= {key: str(entry[key]) for key in _PLAIN_TEXT if entry.get(key, False) is not False}
    if entry.setdefault("better", None) not in (None, "higher", "lower"):
        raise ValueError(f'`better` is {entry["better"]!r}, and not "higher" or "lower"')
    return entry


def _lists(entry: Entry, name: str, key: str) -> bool:
    found = entry.get(name)
    return isinstance(found, list) and bool(found) and isinstance(found[0], dict) and key in found[0]


FORMATS = (
    Format("Google Benchmark", lambda entry: "context" in entry and _lists(entry, "benchmarks", "name"), _google),
    Format("nvbench", lambda entry: _lists(entry, "benchmarks", "states"), _nvbench),
    Format("pytest-benchmark", lambda entry: _lists(entry, "benchmarks", "stats"), _pytest),
    Format(
        "hyperfine", lambda entry: _lists(entry, "results", "command") and _lists(entry, "results", "mean"), _hyperfine
    ),
    Format("llama-bench", lambda entry: "avg_ts" in entry and "n_prompt" in entry, _llama),
    Format("gpubench's plain format", _is_plain, _plain),
)
