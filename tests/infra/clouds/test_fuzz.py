"""Real replies, damaged at random: a call fails as a CloudError or returns something sound."""

import copy
import io
import json
import math
import os
import random

import pytest
import requests

from gpubench.infra.clouds.base import CloudError, Offer, Pod, Unanswered
from tests.standins.renting import client, need, rent, spec

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "250"))
ODD = [None, True, False, 0, -1, 1.5, 10**400, math.nan, math.inf, "", " ", "0.5", "-oProxyCommand=x", "\x1b[2J\n"]
ODD += ["\ud800", "../..", "٣", "x" * 5000, [], [[]], [None], {}, {"id": {}}]
STATUSES = [200, 201, 204, 301, 400, 401, 402, 403, 404, 408, 410, 422, 429, 500, 502]
HEADERS = ["", "soon", "-1", "9" * 400, "Fri, 31 Dec 99999 23:59:59 GMT", "Sat, 02 Jan 2027 12:00:00 +9999"]


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def damaged(rng, status, body):
    root = [copy.deepcopy(body)]
    for _ in range(rng.randint(1, 3)):
        parent, key = rng.choice(list(places(root)))
        if isinstance(parent, dict) and rng.random() < 0.3:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(rng.choice(ODD))
    data = json.dumps(root[0]).encode()
    reply = requests.Response()
    reply.status_code = rng.choice(STATUSES) if rng.random() < 0.2 else status
    reply.headers.update({"Date": rng.choice(HEADERS), "Retry-After": rng.choice(HEADERS)})
    reply.raw = io.BytesIO(
        rng.choices([data, data[: len(data) // 2], rng.randbytes(40), b"[" * 10**5], [17, 1, 1, 1])[0]
    )
    return reply


def assert_sound(value):
    if isinstance(value, Offer):
        assert 0 < value.usd_per_hour < math.inf
        assert 0 <= value.usd_once < math.inf
    if isinstance(value, Pod):
        assert value.id.replace("-", "").replace("_", "").isalnum()
        assert (value.name + value.status).isprintable()
        assert value.usd_per_hour is None or 0 < value.usd_per_hour < math.inf
        assert all(address.host[0].isalnum() and address.user[0].isalnum() for address in value.addresses)
    if isinstance(value, Offer | Pod):
        json.dumps(value.machine, allow_nan=False, ensure_ascii=False).encode()


@pytest.mark.parametrize("operation", ["offers", "create", "get", "pods", "terminate", "account"])
def test_damaged_replies(standin, monkeypatch, operation):
    standin.real_pods = False
    cloud, pod_id = client(standin), rent(standin).id
    wanted, offer = spec(standin), cloud.offers(need())[0]
    arguments = {"offers": [wanted.need], "create": [offer, wanted], "get": [pod_id], "terminate": [pod_id]}

    def call():
        return getattr(cloud, operation)(*arguments.get(operation, []))

    real, send = [], cloud._wire.send
    monkeypatch.setattr(cloud._wire, "send", lambda *given: real.append(send(*given)) or real[-1])
    call()
    templates = [(real[0].status_code, real[0].json() if real[0].content else {})] * 4
    templates.append((400, standin.error(400, f"no {standin.key}").body))

    rng, outcomes = random.Random(f"{standin.name} {operation}"), set()
    monkeypatch.setattr(cloud._wire, "send", lambda doing, _: send(doing, lambda: reply))
    monkeypatch.setattr(cloud, "_terminate_by_sdk", lambda _: None, raising=False)
    for _ in range(ROUNDS):
        reply = damaged(rng, *rng.choice(templates))
        try:
            result = call()
        except CloudError as error:
            outcomes.add("failed")
            assert str(error).isprintable()
            assert standin.key not in str(error)
            # Only an outright refusal may be reported as having rented nothing.
            assert operation != "create" or isinstance(error, Unanswered) or 400 <= reply.status_code < 500
            continue
        outcomes.add("failed" if operation == "account" and result is None else "returned")
        for value in result if isinstance(result, list) else [result]:
            assert_sound(value)
        if operation == "pods" and not result:
            assert [] in reply.json().values()
    assert outcomes == {"failed", "returned"}
