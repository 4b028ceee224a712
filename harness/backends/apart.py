"""Calling a function in a process of its own, for a library that may crash or hang."""

import importlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from gpubench.errors import GpubenchError
from gpubench.text import one_line

_START = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as apart; apart.serve()"


class Crashed(GpubenchError):
    """The process gave no answer."""


def call(module: str, function: str, *arguments: Any, timeout_s: float | None = None) -> Any:
    """Returns or raises what the function does. The module is named, since even its import may crash."""
    question = pickle.dumps((module, function, arguments))
    command = [sys.executable, "-c", _START, *sys.path]
    try:
        done = subprocess.run(command, input=question, capture_output=True, timeout=timeout_s)
    except subprocess.TimeoutExpired as error:
        raise Crashed(f"hung for {timeout_s:g} s") from error
    if done.returncode or not done.stdout:
        cause = signal.strsignal(-done.returncode) if done.returncode < 0 else f"exit status {done.returncode}"
        last = one_line(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])[:300]
        raise Crashed(f"crashed ({cause})" + (f": {last}" if last else ""))
    result, fault = pickle.loads(done.stdout)
    if fault:
        raise fault
    return result


def start(module: str, function: str, *arguments: Any, keep: Sequence[int]) -> "subprocess.Popen[bytes]":
    """For a function that goes on until it is killed, and talks through the file descriptors in `keep`."""
    command = [sys.executable, "-c", _START, *sys.path]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, pass_fds=keep)
    assert process.stdin
    with process.stdin:
        pickle.dump((module, function, arguments), process.stdin)
    return process


def serve() -> None:
    module, function, arguments = pickle.load(sys.stdin.buffer)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the library prints
    answer: tuple[Any, Exception | None]
    try:
        answer = getattr(importlib.import_module(module), function)(*arguments), None
    except Exception as error:
        answer = None, error
    with answers:
        pickle.dump(answer, answers)
    os._exit(0)  # a driver's own exit handlers can hang
