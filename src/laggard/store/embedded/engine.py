"""Starts the embedded engine small. Its own defaults are for a machine that does nothing else."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import clickhouse_connect
from clickhouse_connect.driver.client import Client

from laggard.runtime.config.settings import Settings

PARTS_IN_CAP = 50  # The disk cap drops whole parts, so no merge may make one larger than this share of it.
_MB = 10**6


class Caps(NamedTuple):
    disk_bytes: int
    memory_bytes: int

    @classmethod
    def of(cls, settings: Settings) -> "Caps":
        return cls(int(settings.store_gb * 1000 * _MB), int(settings.store_memory_mb * _MB))


DEFAULT_CAPS = Caps.of(Settings())


def embedded_folder(settings: Settings) -> Path:
    return settings.data_dir / "store"


def connect_embedded(folder: Path, caps: Caps, database: str | None = None) -> Client:
    import chdb  # A collector for a server need not have it.

    # The engine's own handler would hold a crashed process for most of a minute, while it still seems to be up.
    chdb._chdb.set_signal_handlers_enabled(0)
    # Not in the folder, whose disk may be full. The engine has read it by the time that the client exists.
    with tempfile.NamedTemporaryFile("w", prefix="laggard-", suffix=".xml") as config:
        config.write(_xml({"clickhouse": _engine(caps)}))
        config.flush()
        options = {"config-file": config.name, **_queries(caps)}
        return clickhouse_connect.get_client(
            interface="chdb", path=str(folder), database=database or "default", chdb_options=options
        )


def _engine(caps: Caps) -> dict[str, Any]:
    return {
        "max_server_memory_usage": caps.memory_bytes,
        "memory_worker_use_cgroup": 0,  # A cgroup also counts its other processes, such as a model's engine.
        "memory_worker_period_ms": 500,
        "memory_worker_purge_dirty_pages_threshold_ratio": 0.02,
        "merges_mutations_memory_usage_soft_limit": caps.memory_bytes // 4,
        "mark_cache_size": 16 * _MB,
        "index_mark_cache_size": 4 * _MB,
        "primary_index_cache_size": 16 * _MB,
        "statistics_cache_size": 4 * _MB,
        "columns_cache_size": 0,
        "background_pool_size": 2,  # Not niced: the engine aborts if it may not undo that, as without root.
        "background_schedule_pool_size": 4,
        # Each table looks for a merge again and again. An insert makes it look at once, so an idle one can back off.
        "background_processing_pool_task_sleep_seconds_when_no_work_multiplier": 2,
        "background_processing_pool_task_sleep_seconds_when_no_work_max": 60,
        "max_thread_pool_free_size": 16,
        "parts_killer_pool_size": 2,
        "merge_tree": {
            # The parts that were merged go soon, so the new one must be on disk, or known to be torn, by then.
            "old_parts_lifetime": 8,
            "min_rows_to_fsync_after_merge": 1,
            "cleanup_delay_period": 1,
            "max_cleanup_delay_period": 5,
            "cleanup_delay_period_random_add": 1,
            "max_bytes_to_merge_at_max_space_in_pool": caps.disk_bytes // PARTS_IN_CAP,
            "min_bytes_for_full_part_storage": _MB,  # A smaller part is one file to write and sync, and not 16.
            "max_compress_block_size": 1 << 17,  # Writing a part takes buffers of this size for each column.
            # A merge holds a block of each of its parts.
            "merge_max_block_size": 1024,
            "max_parts_to_merge_at_once": 32,
            "min_parts_to_merge_at_once": 12,  # Each merge rewrites its rows, and fewer leave the CPU to ingest.
            # Well above that number, or each merge of small parts rewrites the last merged one too.
            "merge_selector_base": 20,
            "materialize_statistics_on_merge": 0,  # They order joins, and no question here needs that.
        },
    }


def _queries(caps: Caps) -> dict[str, int | str]:
    """A question gets half, so that ingest lives on. Groups and sorts spill to disk before that."""
    spill = caps.memory_bytes // 8
    return {
        "max_memory_usage": caps.memory_bytes // 2,
        "max_bytes_before_external_group_by": spill,
        "max_bytes_before_external_sort": spill,
        # By default a thread needs 1 GB of the cap to be free, which leaves a large question one thread.
        "max_threads_min_free_memory_per_thread": caps.memory_bytes // 4,
        # Compiling takes 30 ms or more, which few of these queries would win back.
        **dict.fromkeys(("compile_expressions", "compile_aggregate_expressions", "compile_sort_description"), 0),
        # Results stay in this process, and most are small.
        "output_format_arrow_compression_method": "none",
        "output_format_arrow_parallel_encoding": 0,
        "output_format_parallel_formatting": 0,
        # The times in a query change, so the 2 kB that this keeps of each one would only fill memory.
        "use_query_condition_cache": 0,
        # There are no system logs to hold what these gather.
        "log_queries": 0,
        "log_processors_profiles": 0,
        "query_profiler_real_time_period_ns": 0,
        "query_profiler_cpu_time_period_ns": 0,
        "memory_profiler_step": 0,
    }


def _xml(tree: dict[str, Any]) -> str:
    return "".join(f"<{tag}>{_xml(each) if isinstance(each, dict) else each}</{tag}>" for tag, each in tree.items())
