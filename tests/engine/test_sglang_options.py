"""Real SGLang with mixed steps, and without overlap."""

import pytest

from lab.process import eventually
from lab.sglang import Sglang
from laggard.records.batches import expand
from laggard.records.rows import Step
from tests.engine.calls import call, post

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(900)]

TEXT = "/v1/completions"


def test_a_mixed_step_holds_a_chunk_and_a_decode(tmp_path):
    flags = ["--enable-mixed-chunk", "--chunked-prefill-size", "64", "--disable-overlap-schedule"]
    with Sglang(tmp_path, flags=flags) as engine:
        stream = post(engine, TEXT, {"rid": "decodes", "prompt": [7] * 10, "stream": True, "max_tokens": 150})
        (chunks := stream.getresponse()).readline()
        call(engine, TEXT, {"rid": "reads", "prompt": list(range(100, 300))})
        chunks.read()
        eventually(lambda: len(engine.rows("requests")) == 2)
        batches = [batch for _, batch in expand(Step(**row) for row in engine.rows("steps"))]
    reading = [batch for batch in batches if "reads" in batch and batch["reads"].prefill]
    assert sum(batch["reads"].prefill for batch in reading) == 200
    assert {batch["decodes"][:2] for batch in reading} == {(0, 1)}
    assert [batch["decodes"].context for batch in batches if "decodes" in batch] == [0, *range(10, 159)]
    assert "not understood" not in engine.log
