"""Timed launches that are short, and yet end on a published residue."""

from typing import Any

import numpy as np

from gpubench.harness.pack import Mismatch
from gpubench.packs.mersenne import integers
from gpubench.packs.mersenne.chain import Chain, Log
from gpubench.packs.mersenne.jobs import Job

STRIDE = 100  # iterations in a launch


class Laps:
    """Each launch takes the job's sequence further, and the launch after its end starts it again."""

    def __init__(self, chain: Chain, job: Job, log: Log) -> None:
        self._chain, self._job, self._log = chain, job, log
        self.detail: dict[str, Any] = {}
        self._range = chain.device.upload(np.zeros(2, np.uint32))
        self._note = chain.passes.program.kernel("note_lap").bind(1, 1, chain.number.words, self._range)

    def reset(self) -> None:
        self._chain.forget()

    def launch(self) -> None:
        chain, lap = self._chain, self._job.iterations
        to = chain.done % lap + STRIDE
        if to == STRIDE:
            chain.start()
        chain.advance(to)
        if to == lap:
            chain.finish()
            self._note()

    def check(self) -> str:
        """Runs on to the end of the lap. Every earlier lap must have ended on the same words."""
        chain, job = self._chain, self._job
        if 0 < chain.done < job.iterations:
            chain.complete(job.iterations, self._log)
            self._note()
        answer = integers.res64(chain.residue())
        if answer != job.published:
            raise Mismatch(f"{job} gave {answer}, but {job.published} is published")
        largest, not_smallest = self._range.read(np.uint32)
        if largest != ~not_smallest:
            raise Mismatch(f"{job} did not give the same residue every time")
        self.detail |= chain.number.describe()
        return answer
