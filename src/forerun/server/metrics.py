"""What `/metrics` reports. Any client can read it, so it counts only what the answers themselves tell."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from forerun.cache import BlockTable
from forerun.engine import Scheduler
from forerun.sequence import Sequence

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)


def refusals(registry: CollectorRegistry) -> Counter:
    meaning = "Requests answered with an error before any work"
    return Counter("forerun_refused_requests", meaning, ["status"], registry=registry)


class Metrics:
    def __init__(self, scheduler: Scheduler, full_stats: bool) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"forerun_{name}", meaning, labels, registry=registry)

        def replies() -> list[BlockTable]:
            return [slots for seq, slots in list(scheduler.running.items()) if seq.generates]

        def pages_in_use() -> int:
            """Unless the stats are full, a page counts for each reply that shares it."""
            held = sum(len(slots.pages) for slots in replies())
            return scheduler.cache.pages_in_use if full_stats and held else min(held, scheduler.cache.pages)

        self.refused = refusals(registry)
        self.preemptions = counter(
            "preemptions", "Times that a reply gave way because the KV cache or the batch was full"
        )
        self._replies = counter("replies", "Replies that have ended", "reason")
        self._prompt = counter("prompt_tokens", "Prompt tokens of those replies")
        self._cached = counter("cached_tokens", "Of those, the ones that were reused")
        self._generated = counter("generated_tokens", "Tokens in those replies")
        self._passes = counter("target_passes", "Passes of the target that each took after its first token")
        self._drafted = counter("drafted_tokens", "Draft tokens that were checked", "source")
        self._accepted = counter("accepted_tokens", "Draft tokens that saved a pass", "source")
        self._first_token = Histogram(
            "forerun_first_token_seconds", "Time to a reply's first token", registry=registry, buckets=_SECONDS
        )
        for name, meaning, value in (
            ("running_replies", "Replies in the batch", lambda: len(replies())),
            ("waiting_replies", "Replies in the queue", lambda: len(scheduler.waiting)),
            ("kv_pages_in_use", "Pages of the KV cache that running replies hold", pages_in_use),
            ("kv_pages", "The most pages that the KV cache may have", lambda: scheduler.cache.pages),
        ):
            Gauge(f"forerun_{name}", meaning, registry=registry).set_function(value)

    def count(self, seq: Sequence, stats: dict[str, Any]) -> None:
        self._replies.labels(seq.finish_reason).inc()
        self._generated.inc(seq.generated)
        self._passes.inc(stats["target_passes"] or 0)
        if seq.generated:
            self._prompt.inc(seq.prompt_length)
            self._cached.inc(stats["cached_tokens"])
            self._first_token.observe(stats["prefill_seconds"])
        for counter, name in ((self._drafted, "drafted_by_source"), (self._accepted, "accepted_by_source")):
            for source, count in (stats[name] or {}).items():
                counter.labels(source).inc(count)
