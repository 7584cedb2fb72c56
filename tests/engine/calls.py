"""A plain HTTP client for the OpenAI routes, which keeps what the API said."""

import http.client
import json
import time
from dataclasses import dataclass, field
from urllib.parse import urlsplit


@dataclass
class Answer:
    status: int
    id: str | None = None
    usage: dict | None = None
    chunk_ns: list = field(default_factory=list)


def post(engine, route, body, headers=None):
    connection = http.client.HTTPConnection(urlsplit(engine.api).netloc, timeout=120)
    if body.get("stream"):
        body = {"stream_options": {"include_usage": True}, **body}
    body = {"model": engine.model, "max_tokens": 8, "ignore_eos": True, **body}
    connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json", **(headers or {})})
    return connection


def call(engine, route, body, headers=None, hang_up_after=None):
    connection = post(engine, route, body, headers)
    try:
        response = connection.getresponse()
        answer = Answer(response.status)
        if not response.getheader("content-type").startswith("text/event-stream"):
            whole = json.load(response)
            answer.id, answer.usage = whole.get("id"), whole.get("usage")
            return answer
        for line in response:
            if line.startswith(b"data: [DONE]") or len(answer.chunk_ns) == hang_up_after:
                break
            if line.startswith(b"data: "):
                chunk = json.loads(line[6:])
                answer.id, answer.usage = chunk["id"], chunk.get("usage") or answer.usage
                delta = chunk["choices"] and chunk["choices"][0].get("delta", {})
                # A chat's first chunk names the role, and SGLang's last has only the finish reason.
                if chunk["choices"] and "role" not in delta and delta != {"reasoning_content": None}:
                    answer.chunk_ns.append(time.time_ns())
        response.close()
        return answer
    finally:
        connection.close()
