"""A small application with retrieval, routing and a fallback, traced with OpenTelemetry alone.

    laggard up --config examples/rag_app.toml
    python examples/rag_app.py
    laggard report

Its stores are sleeps. So is its model, a stand-in whose first choice sometimes hangs, unless --base-url names an
OpenAI-compatible server.
"""

import argparse
import contextvars
import json
import os
import random
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from urllib.parse import urlsplit

from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

tracer = trace.get_tracer("rag_app")
CALL_ERRORS = (OSError, HTTPException, ValueError)
MAX_TOKENS = {"/ask": 16, "/summarise": 64}


def handle(number: int, options: argparse.Namespace) -> None:
    route = "/summarise" if number % 4 == 3 else "/ask"
    with tracer.start_as_current_span(f"POST {route}", kind=trace.SpanKind.SERVER, attributes={"http.route": route}):
        work("validate question", 0.003)
        with ThreadPoolExecutor() as pool:
            # A thread does not inherit the current span by itself.
            pool.submit(contextvars.copy_context().run, work, "vector search", 0.04)
            pool.submit(contextvars.copy_context().run, work, "load history", 0.02)
        work("pick model", 0.002)
        try:
            chat(options.model, MAX_TOKENS[route], options, stand_in_hangs=number % 10 == 4)
        except CALL_ERRORS:
            chat(options.fallback_model or options.model, MAX_TOKENS[route], options)
        work("save answer", 0.005)


def work(name: str, seconds: float) -> None:
    with tracer.start_as_current_span(name):
        time.sleep(seconds * random.uniform(0.7, 1.5))


def chat(model: str, max_tokens: int, options: argparse.Namespace, stand_in_hangs: bool = False) -> str:
    """One attempt, with the attributes of the GenAI conventions."""
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": model, "gen_ai.provider.name": "stand-in"}
    if options.base_url:
        url = urlsplit(options.base_url)
        port = url.port or (443 if url.scheme == "https" else 80)
        attributes |= {"gen_ai.provider.name": "openai", "server.address": url.hostname, "server.port": port}
        chunks = served(model, max_tokens, options)
    else:
        chunks = stand_in(max_tokens, hang_s=options.timeout if stand_in_hangs else 0)
    with tracer.start_as_current_span(f"chat {model}", kind=trace.SpanKind.CLIENT, attributes=attributes) as span:
        began, answer = time.monotonic(), ""
        try:
            for chunk in chunks:
                text = "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
                if text and not answer:
                    span.set_attribute("gen_ai.response.time_to_first_chunk", time.monotonic() - began)
                    span.set_attribute("gen_ai.response.id", chunk.get("id", ""))
                if usage := chunk.get("usage"):
                    span.set_attribute("gen_ai.usage.input_tokens", usage["prompt_tokens"])
                    span.set_attribute("gen_ai.usage.output_tokens", usage["completion_tokens"])
                answer += text
        except CALL_ERRORS as error:
            span.set_attribute("error.type", type(error).__name__)
            raise
        return answer


def stand_in(max_tokens: int, hang_s: float) -> Iterator[dict]:
    time.sleep(hang_s or random.uniform(0.05, 0.08))
    if hang_s:
        raise TimeoutError("the stand-in hung")
    for _ in range(max_tokens):
        yield {"choices": [{"delta": {"content": "word "}}]}
        time.sleep(0.005)
    yield {"choices": [], "usage": {"prompt_tokens": 300, "completion_tokens": max_tokens}}


def served(model: str, max_tokens: int, options: argparse.Namespace) -> Iterator[dict]:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("RAG_APP_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    propagate.inject(headers)  # The engine's own spans then join this trace.
    body = {
        "model": model,
        "messages": [{"role": "user", "content": "Why is the sky blue?"}],
        "max_tokens": max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    url = f"{options.base_url.rstrip('/')}/chat/completions"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=options.timeout) as response:
        for line in response:
            data = line.removeprefix(b"data:").strip()
            if line.startswith(b"data:") and data != b"[DONE]":
                if "error" in (chunk := json.loads(data)):
                    raise ConnectionError("the stream ended in an error")
                yield chunk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--collector", default="http://127.0.0.1:4318", help="where Laggard listens")
    parser.add_argument("--requests", type=int, default=100)
    parser.add_argument("--base-url", help="such as http://127.0.0.1:8000/v1; a key goes in RAG_APP_API_KEY")
    parser.add_argument("--model", default="stand-in")
    parser.add_argument("--fallback-model", help="default: the same model again")
    parser.add_argument("--timeout", type=float, default=0.8, help="seconds of silence before it falls back")
    options = parser.parse_args()

    provider = TracerProvider(resource=Resource.create({"service.name": "rag-app"}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{options.collector.rstrip('/')}/v1/traces")))
    trace.set_tracer_provider(provider)
    with ThreadPoolExecutor(4) as users:
        handled = [users.submit(handle, number, options) for number in range(options.requests)]
    provider.shutdown()
    errors = [error for each in handled if (error := each.exception())]
    print(f"{options.requests} requests to {options.base_url or 'a stand-in model'}, {len(errors)} failed.")
    print(f"The first error: {errors[0]}" if errors else "In a few seconds, run: laggard report")


if __name__ == "__main__":
    main()
