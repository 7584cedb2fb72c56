"""A server of chat completions for tests to start as a program. It records with the SDK, and serves one call at a time.

python -m tests.support.recorded_server MODEL    # prints its URL, and ends with its input
"""

import json
import sys
import threading
import time
import uuid

from laggard.sdk import Recorder
from tests.support.upstream import Upstream, response

PROMPT_TOKENS, TOKENS, STEP_S = 8, 5, 0.02
recorder, slot = Recorder(engine="stand-in", model=sys.argv[1]), threading.Lock()


def answer(asked):
    body, id = json.loads(asked.read()), f"chatcmpl-{uuid.uuid4().hex}"
    with recorder.request(id, tenant=body["user"], prompt_tokens=PROMPT_TOKENS) as request:
        request.request_bytes, request.output_tokens, request.http_status = len(asked.body), TOKENS, 200
        request.phase("queue")
        with slot:
            for token in range(TOKENS):
                with recorder.step({id: 1 if token else PROMPT_TOKENS}, prefill=[] if token else [id]):
                    time.sleep(STEP_S)
        choice = {"index": 0, "message": {"content": "a" * body.get("answer_bytes", TOKENS)}, "finish_reason": "length"}
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": TOKENS}
        whole = response({"id": id, "choices": [choice], "usage": usage})
        request.phase("network")
    asked.send(whole)  # After its end, as in a server that hands the answer to a buffer.


if __name__ == "__main__":
    with Upstream() as server:
        server.handler = answer
        print(server.url, flush=True)
        sys.stdin.read()
