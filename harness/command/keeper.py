"""The parent of one shell line, so that nothing which the line starts outlives it, or outlives the harness.

Run as `python -I -S keeper.py LIBRARIES REPORT_FD PROGRAM...`. The closing of its standard input is the order to stop.
It starts before every run, so it imports little.
"""

import os
import select
import signal
import sys
import time

MARK = "GPUBENCH_COMMAND"
GRACE_S = 4.0  # for a stopped program to save its work
_SET_CHILD_SUBREAPER = 36


def main(report: int, command: list[str]) -> None:
    os.set_inheritable(report, False)
    if sys.platform == "linux":
        import ctypes

        # An orphan becomes our child, whatever session and environment it has taken.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    wake, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # unlike an ignored signal, this is not inherited
    started = time.monotonic()
    shell = os.posix_spawnp(
        command[0],
        command,
        os.environ,
        file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
        setpgroup=0,  # so that `kill 0` in a script reaches only the script
        setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],
    )
    ended: dict[int, int] = {}
    while _reap(ended) and shell not in ended and 0 not in select.select([0, wake], [], [])[0]:
        os.read(wake, 4096)
    seconds = time.monotonic() - started
    if shell not in ended:
        _signal_all(signal.SIGTERM)
    deadline = time.monotonic() + (0 if shell in ended else GRACE_S)
    while _reap(ended) and time.monotonic() < deadline:
        time.sleep(0.01)
    # Again until none is left, since one may fork meanwhile; bounded, since a driver can hold a killed process.
    while (_reap(ended) or sys.platform != "linux") and _signal_all(signal.SIGKILL) and time.monotonic() < deadline + 3:
        time.sleep(0.01)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # the harness may be gone
    os.write(report, f"{ended.get(shell, -signal.SIGKILL)} {seconds}".encode())


def _reap(ended: dict[int, int]) -> bool:
    """Notes the children that have ended, and says whether any is left."""
    try:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    except ChildProcessError:
        return False
    return True


def _signal_all(number: int) -> bool:
    from contextlib import suppress

    import psutil

    from gpubench import processes

    # A Mac hands us no orphans, but most keep their environment.
    found = {*psutil.Process().children(recursive=True), *processes.marked(MARK, os.environ[MARK])} - {psutil.Process()}
    for process in found:
        with suppress(psutil.Error):
            process.send_signal(number)
    return bool(found)


if __name__ == "__main__":
    sys.path += sys.argv[1].split(os.pathsep)
    main(int(sys.argv[2]), sys.argv[3:])
