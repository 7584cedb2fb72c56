"""SGLang's own step loop and scheduler on a `Bench`, in its venv: `python -m lab.sim.bare_sglang FOLDER`.

A process can hold only one scheduler, so each case gets a fork. Its model is tiny, and never runs.
"""

import json
import multiprocessing
import pickle
import random
import sys
from array import array
from collections import deque
from pathlib import Path

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers import scheduler as module
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, prepare_server_args

from lab.sim.bench import STOP_TOKEN, Bench, Case, Member, cases_in
from lab.sim.plan import Call

SHAPE = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "vocab_size": 8192,
}
MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 2**15, **SHAPE}
FIXED = "--load-format dummy --dtype float32 --device cpu --attention-backend torch_native --skip-tokenizer-init"


def _request(call: Call, unused: int) -> TokenizedGenerateReqInput:
    asked = SamplingParams(
        max_new_tokens=call.output + unused, temperature=0, ignore_eos=not unused, stop_token_ids=[STOP_TOKEN]
    )
    asked.normalize(None)
    prompt = array("q", [100 + int(call.id), *random.Random(call.id).choices(range(100, 8000), k=call.prompt - 1)])
    return TokenizedGenerateReqInput(
        **dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")),
        rid=call.id,
        input_ids=prompt,
        sampling_params=asked,
        return_logprob=False,
        logprob_start_len=-1,
        top_logprobs_num=0,
        stream=True,
    )


def play(case: Case, path: Path) -> None:
    given = [word for flag, value in case.flags.items() if value != "false" for word in (flag, value) if word != "true"]
    arguments = prepare_server_args(
        ["--model-path", str(path.parent), *FIXED.split(), "--log-level=error", "--mem-fraction-static=0.5", *given]
    )
    arguments.resolve_once()
    module.publish(arguments, role="scheduler", ranks=module.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    scheduler, bench, under_way = module.Scheduler(arguments, PortArgs.init_new(arguments)), Bench(case), deque()
    process_result = scheduler.process_batch_result

    def ingest() -> None:
        if not (calls := bench.arrivals(is_idle=False)) and not under_way and scheduler.is_fully_idle():
            scheduler.on_idle()
            calls = bench.arrivals(is_idle=True)
        scheduler.gracefully_exit = calls is None
        scheduler.process_input_requests([_request(call, case.unused) for call in calls or ()])

    def forward(batch, **_: object) -> object:
        decoding = batch.reqs if batch.forward_mode.is_decode() else batch.decoding_reqs or ()
        members = []
        for place, (request, length) in enumerate(zip(batch.reqs, batch.seq_lens_cpu.tolist(), strict=True)):
            read = 0 if request in decoding else batch.extend_lens[place]
            members.append(Member(request.rid, read, int(not read), length - (read or 1)))
        under_way.append(bench.launch(members))
        tokens = torch.tensor([bench.token_of(member) for member in members])
        return module.GenerationBatchResult(logits_output=LogitsProcessorOutput(None), next_token_ids=tokens)

    def take_in(batch, result) -> None:
        before, step = [(request, len(request.output_ids)) for request in batch.reqs], under_way.popleft()
        bench.take_in(step)
        process_result(batch, result)
        step.emitted = [request.rid for request, tokens in before if len(request.output_ids) > tokens]

    scheduler.ingest_requests, scheduler.process_batch_result = ingest, take_in
    scheduler.tp_worker.forward_batch_generation = forward
    type(scheduler.ipc_channels.send_to_detokenizer).send_output = lambda *_, **__: None
    scheduler.run_event_loop()
    path.write_bytes(pickle.dumps(bench.steps))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "config.json").write_text(json.dumps(MODEL))
    for case_and_path in cases_in(folder):
        (child := multiprocessing.get_context("fork").Process(target=play, args=case_and_path)).start()
        child.join()
        if child.exitcode:
            sys.exit(f"SGLang failed with {case_and_path[0].flags}")
