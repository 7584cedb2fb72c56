import contextlib
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.errors import LaggardError
from laggard.records.rows import Gauge, GpuSample
from laggard.runtime import codec
from laggard.sources.scrape import dcgm, engines
from laggard.sources.scrape.page import MAX_SERIES, read_page

MIB = 1 << 20
ENGINES = {
    "vLLM, two engines": (
        """# TYPE vllm:num_requests_running gauge
        vllm:num_requests_running{engine="0"} 3.0
        vllm:num_requests_running{engine="1"} 3.0
        vllm:num_requests_waiting{engine="0",model_name="a \\"b\\"} 9"} 5.0 1700000000000
        vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 5.0
        vllm:kv_cache_usage_perc{engine="0"} 0.25
        vllm:kv_cache_usage_perc{engine="1"} 0.75
        vllm:gpu_cache_usage_perc{engine="0"} 0.25
        vllm:num_preemptions_total{engine="0"} 2.0
        vllm:num_preemptions_created{engine="0"} 1.7e+09
        vllm:prefix_cache_hits_total{engine="0"} 1e+03
        vllm:prefix_cache_queries_total{engine="0"} 4000.0""",
        Gauge(1, "", 6, 5, 0.75, 2, 1000, 4000, engine="vllm"),
    ),
    "old vLLM": (
        "vllm:gpu_cache_usage_perc 0.5\r\nvllm:gpu_prefix_cache_hit_rate 0.125\r\n",
        Gauge(1, kv_usage=0.5, engine="vllm"),
    ),
    "SGLang, where ranks repeat each other": (
        """sglang:num_running_reqs{dp_rank="0",tp_rank="0"} 4
        sglang:num_running_reqs{dp_rank="0",tp_rank="1"} 4
        sglang:num_running_reqs{dp_rank="1",tp_rank="2"} 1
        sglang_num_queue_reqs{priority=""} 3
        sglang_num_queue_reqs{priority="10"} 2
        sglang:token_usage 0.5
        sglang:prompt_tokens_total 70
        sglang:cache_hit_rate 0.25
        sglang:num_retracted_requests_total 7""",
        Gauge(1, "", 5, 3, 0.5, 7, 0, 70, engine="sglang"),
    ),
    "TensorRT-LLM": (
        """trtllm_num_requests_running 8
        trtllm_num_requests_waiting 4
        trtllm_kv_cache_utilization 0.5
        trtllm_prompt_cached_tokens_total 10
        trtllm_prompt_tokens_total 30""",
        Gauge(1, "", 8, 4, 0.5, None, 10, 30, engine="tensorrt-llm"),
    ),
    "Triton with TensorRT-LLM": (
        """nv_trt_llm_request_metrics{request_type="max"} 512
        nv_trt_llm_request_metrics{request_type="scheduled"} 6
        nv_trt_llm_request_metrics{request_type="waiting"} 9
        nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="used"} 1
        nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="fraction"} 0.5""",
        Gauge(1, "", 6, 9, 0.5, engine="triton"),
    ),
    "Triton": (
        'nv_inference_pending_request_count{model="a"} 1\nnv_inference_pending_request_count{model="b"} 2',
        Gauge(1, waiting=3, engine="triton"),
    ),
    "TGI": ("tgi_queue_size 2\ntgi_batch_current_size 16", Gauge(1, "", 16, 2, engine="tgi")),
    "llama.cpp": (
        "llamacpp:requests_processing 1\nllamacpp:requests_deferred 0",
        Gauge(1, "", 1, 0, engine="llama.cpp"),
    ),
}


def exported(labels="", **values):
    gpu = f'gpu="3",UUID="GPU-a",modelName="H100",hostname="node"{labels}'
    return "".join(f"DCGM_FI_DEV_{name}{{{gpu}}} {value}\n" for name, value in values.items())


def readings(text):
    [gpu] = read_page(text, 1).gpus
    assert (gpu.uuid, gpu.host, gpu.name, gpu.index) == ("GPU-a", "node", "H100", 3)
    return dict(item for item in list(asdict(gpu).items())[5:] if item[1] not in (None, []))


@pytest.mark.parametrize("engine", ENGINES)
def test_each_engine_is_known_by_its_page(engine):
    text, gauge = ENGINES[engine]
    assert read_page(text, 1) == (gauge, [], {})


@pytest.mark.parametrize("value", ["NaN", "-1", "+Inf", "1e300", "9" * 400])
def test_a_sum_with_an_unsound_part_is_not_measured(value):
    text = f'tgi_queue_size{{m="a"}} 1\ntgi_queue_size{{m="b"}} {value}\nsglang:token_usage {value}\n'
    assert read_page(text + "tgi_batch_current_size 2", 1).gauge == Gauge(1, running=2, engine="tgi")


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "no metric"),
        ("<html>go_goroutines 7</html>", "no metric"),
        ("tgi_queue_size 1\ntgi_batch_current_size{a=", "not valid"),
        ("tgi_queue_size 1\n" * (MAX_SERIES + 1), "over 4,000"),
        ("tgi_queue_size{" + "a" * 5000, "over 4,096"),
    ],
    ids=range(5),
)
def test_a_page_that_cannot_be_used_is_refused(text, why):
    with pytest.raises(LaggardError, match=why):
        read_page(text, 1)


def test_old_and_new_dcgm_names_give_the_same_readings():
    old = exported(SM_CLOCK=1410, GPU_TEMP=80, POWER_USAGE=300.5, GPU_UTIL=97, THERMAL_VIOLATION=2 * 10**15)
    old += exported(FB_USED=30, FB_FREE=60, FB_RESERVED=10, CLOCK_THROTTLE_REASONS=32)
    old += exported(MAX_SM_CLOCK=1980, MEM_COPY_UTIL=40, SYNC_BOOST_VIOLATION=10**9, POWER_MGMT_LIMIT=700)
    new = exported(SM_CLOCK_HERTZ=1.41e9, GPU_TEMP_CELSIUS=80, BOARD_POWER_WATTS=300.5, GPU_UTIL_RATIO=0.97)
    new += exported(GPU_THERMAL_THROTTLE_SECONDS_TOTAL=2e6, FB_USED_BYTES=30 * MIB, FB_CAPACITY_BYTES=100 * MIB)
    new += exported(SM_MAX_CLOCK_HERTZ=1.98e9, MEMORY_UTIL_RATIO=0.4, GPU_SYNC_BOOST_THROTTLE_SECONDS_TOTAL=1)
    new += exported(BOARD_POWER_LIMIT_REQUESTED_WATTS=700)
    assert readings(old) == readings(new + exported(CLOCKS_EVENT_REASONS=32))
    assert readings(old) == {
        "sm_clock_mhz": 1410,
        "temperature_c": 80,
        "power_w": 300.5,
        "utilization_percent": 97,
        "memory_used_bytes": 30 * MIB,
        "memory_total_bytes": 100 * MIB,
        "throttle_mask": 32,
        "sw_thermal_ns_total": 2 * 10**15,
        "max_sm_clock_mhz": 1980,
        "memory_utilization_percent": 40,
        "sync_boost_ns_total": 10**9,
        "power_limit_w": 700,
    }


def test_dcgms_blanks_are_not_readings():
    blanks = exported(GPU_UTIL=0x7FFFFFF2, POWER_USAGE=2.0**47 + 2, POWER_VIOLATION=0x7FFFFFFFFFFFFFF2, MEMORY_TEMP=0)
    assert readings(blanks + exported(GPU_TEMP=40, SM_CLOCK="NaN")) == {"temperature_c": 40}


def test_a_pods_share_of_a_gpu_is_not_the_gpus_reading():
    pods = exported(',pod_uid="a"', GPU_UTIL=90, FB_USED=9, GPU_TEMP=70)
    pods += exported(',pod_uid="b"', GPU_UTIL=0, FB_USED=0)
    whole = {"utilization_percent": 95, "memory_used_bytes": 10 * MIB, "temperature_c": 70}
    assert readings(exported(GPU_UTIL=95, FB_USED=10) + pods) == whole


def test_mig_instances_and_pods_make_one_gpu():
    parts = [',GPU_I_ID="1",pod="a"', ',GPU_I_ID="1",pod="b"', ',GPU_I_ID="2"']
    text = "".join(exported(labels, POWER_USAGE=90, FB_USED=5, FB_FREE=4, FB_RESERVED=1) for labels in parts)
    assert readings(text) == {"power_w": 90, "memory_used_bytes": 10 * MIB}


_LINES = st.tuples(
    st.sampled_from(sorted(engines.NAMES | dcgm.NAMES)),
    st.sampled_from([" ", '{UUID="a",gpu="²"} ', '{UUID="a",GPU_I_ID="1"} ']) | st.text('{}",=\\ a#', max_size=8),
    st.floats().map(str) | st.integers().map(str),
).map("".join)


@given(st.lists(_LINES, max_size=4))
def test_any_page_is_refused_or_gives_rows_that_the_collector_takes(lines):
    with contextlib.suppress(LaggardError):
        page = read_page("\n".join(lines), 1)
        for row in filter(None, [page.gauge, *page.gpus]):
            assert codec.checked(type(row), asdict(row)) == row


def test_real_scrapes(shared):
    def page(name):
        return read_page((shared / name).read_text(), 1)

    assert page("public/metrics/vllm-minimax-m2.5.prom").gauge == Gauge(1, "", 0, 0, 0, 0, 0, 0, "vllm")
    assert page("public/metrics/vllm-v0-llama8b.prom").gauge == Gauge(
        1, "", 3, 5, 0.0026235242675994863, 0, engine="vllm"
    )
    assert page("recordings/wire/metrics.txt").gauge == Gauge(1, "", 0, 0, 0, 0, 0, 2791, "vllm")
    assert page("recordings/wire/llama_metrics.txt").gauge == Gauge(1, "", 0, 0, engine="llama.cpp")
    gauge, gpus, last_xids = page("public/dcgm/gb200x4.prom")
    assert (gauge, [gpu.index for gpu in gpus], set(last_xids.values())) == (None, [0, 1, 2, 3], {0})
    first = gpus[0]
    assert first == GpuSample(
        *(1, first.uuid, first.host, "NVIDIA GB200", 0, 120, None, 3996, 28, 31, 170.582, None, 0, 0),
        memory_used_bytes=16 * MIB,
        memory_total_bytes=(188399 + 16 + 1055) * MIB,
    )
