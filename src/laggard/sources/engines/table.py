"""The engines whose spans are read. The first to recognise a root reads it."""

from laggard.sources.engines import gen_ai, sglang, tensorrt_llm, tgi, triton, vllm

ENGINES = (sglang.ENGINE, tensorrt_llm.ENGINE, vllm.ENGINE, triton.ENGINE, tgi.ENGINE, gen_ai.ENGINE)
