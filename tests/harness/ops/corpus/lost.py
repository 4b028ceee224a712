"""Candidates that take the process with them, on both sides of one that is right."""

import os
import time

import torch
import torch.nn.functional as F

import gpubench


def hangs(x):
    if x.is_cuda:
        torch.cuda._sleep(int(60e9))  # half a minute
    else:
        time.sleep(600)
    return x.exp()


def right(x):
    return (x / 2).exp().square()


def crashes(x):
    if not x.is_cuda:
        os.abort()
    return x[torch.full_like(x, 1 << 30, dtype=torch.int64)]  # an assertion on the card, which breaks the context


# On a card, this reference rejects signed inputs by such an assertion.
@gpubench.op(
    reference=F.binary_cross_entropy, candidates={"right": lambda p, y: -(y * p.log() + (1 - y) * (1 - p).log()).mean()}
)
def before():
    return torch.rand(999) / 2 + 0.25, torch.rand(999)


@gpubench.op(reference=torch.exp, candidates=[hangs, right, crashes])
def exp():
    return torch.randn(1000)


@gpubench.op(reference=torch.exp, candidates=right)
def after():
    return torch.randn(10)
