"""No input may bring a 500. What is generated here meets a stack with no worker, so no URL is ever fetched."""

import contextlib
import json
import os
import random
from unittest import SkipTest

import numpy as np
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.errors import Unsatisfiable
from schemathesis.checks import not_a_server_error

from inferq import InferqError
from inferq.tensors import DTYPES
from inferq_gateway import tensor_codec
from inferq_gateway.kserve import codec
from tests.gateway.serving import AUTH, Gateway

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 6))
ODD = [-1, 0, 1, 2, 2**31, 2**63, 2**70, 1.5, True, None, "", "BYTES", "FP32", [], {}, [[]], [0, 2**62], [1] * 70, [-1]]


@pytest.fixture(scope="module")
def full_gateway(idle_stack):
    """Its queue is always full, so that a call which would wait for a worker is answered at once."""
    with Gateway(idle_stack, max_queued_jobs=1) as gateway:
        gateway.http.post("/v1/jobs/embed?model=light", files={"file": b"x"}).raise_for_status()
        yield gateway


def valid_call(rng):
    arrays, entries, data = {}, [], b""
    for name in "ab":
        datatype, shape = rng.choice(list(DTYPES)), [rng.randrange(4) for _ in range(rng.randrange(3))]
        values = [
            rng.randbytes(rng.randrange(5)) if datatype == "BYTES" else rng.randrange(2) for _ in np.ndindex(*shape)
        ]
        arrays[name] = np.array(values, DTYPES[datatype]).reshape(shape)
        data += (blob := tensor_codec.to_bytes(arrays[name]))
        entries.append(
            {"name": name, "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": len(blob)}}
        )
    return arrays, {"inputs": entries, "outputs": [{"name": "sum", "parameters": {"classification": 1}}]}, data


def damaged_call(rng):
    _, fields, data = valid_call(rng)
    entry, output = rng.choice(fields["inputs"]), fields["outputs"][0]
    match rng.randrange(4):
        case 0:
            owner = rng.choice([fields, entry, entry["parameters"], output, output["parameters"]])
            owner[rng.choice(list(owner))] = rng.choice(ODD)
        case 1:
            entry.update(parameters={}, data=[rng.choice(ODD) for _ in range(rng.randrange(3))])
        case 2:
            data = rng.choice([data[: rng.randrange(len(data) + 1)], data + b"\0", rng.randbytes(len(data))])
    head = json.dumps(fields).encode()
    body = bytearray(head + data)
    if rng.random() < 0.2:
        body[rng.randrange(len(body))] = rng.randrange(256)
    return bytes(body), str(rng.choice([*[len(head)] * 9, len(head) + 1, -1, "9" * 5000, "1e1", 0]))


def test_the_parser_gives_back_what_was_sent():
    rng = random.Random(1)
    for _ in range(500):
        arrays, fields, data = valid_call(rng)
        head = json.dumps(fields).encode()
        np.testing.assert_equal(codec.decode(head + data, str(len(head))).inputs, arrays)


def test_the_parser_raises_only_bad_input():
    rng, refused = random.Random(2), 0
    for _ in range(20_000):
        try:
            codec.decode(*damaged_call(rng))
        except InferqError as error:
            refused += 1
            assert error.code == "bad_input"
    assert 10_000 < refused < 20_000


def test_damaged_tensors_get_400(full_gateway):
    rng = random.Random(3)
    for _ in range(400):
        body, length = damaged_call(rng)
        reply = full_gateway.http.post("/v2/models/add-sub/infer", content=body, headers={codec.HEADER_LENGTH: length})
        assert reply.status_code == 400 and reply.json()["error"], body


@pytest.mark.parametrize("body", [b"[" * 100_000, b'{"id": "\\ud800", "x": NaN}', b"\xff", b"1" * 5000, b""])
def test_json_that_parsers_trip_on(full_gateway, body):
    for path in ("/v2/models/add-sub/infer", "/v1/jobs/embed", "/v1/jobs/infer", "/v1/models/add-sub:predict"):
        assert (
            full_gateway.http.post(path, content=body, headers={"content-type": "application/json"}).status_code == 400
        )


@pytest.mark.slow
def test_schemathesis(full_gateway):
    schema = schemathesis.openapi.from_dict(full_gateway.http.get("/openapi.json").json())
    schema.config.update(base_url=full_gateway.url)
    for operation in (each.ok() for each in schema.get_all_operations()):
        if operation.path != "/readyz":  # With no worker it answers 503, as it should.
            for mode in schemathesis.GenerationMode:
                probe(operation.as_strategy(generation_mode=mode))


def probe(cases):
    @given(cases)
    @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    def check(case):
        case.call_and_validate(headers=AUTH, checks=[not_a_server_error])
        # Again with a model that exists, to get past the look-up.
        for part in (case.path_parameters, case.body) if case.method.upper() != "DELETE" else ():
            if isinstance(part, dict) and (names := {"name", "model", "onnx_name"} & part.keys()):
                part.update(dict.fromkeys(names, "light"))
                case.call_and_validate(headers=AUTH, checks=[not_a_server_error])

    with contextlib.suppress(Unsatisfiable, SkipTest):  # Some routes have no input that could be wrong.
        check()
