"""Prometheus metrics. Those that vLLM has keep its names and meanings, so its dashboards work."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from moe_jax.engine.frontend.outputs import RequestOutput
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.engine.stats import Stats

# Each metric's field of `Stats`, and its meaning.
_GAUGES = {
    "vllm:num_requests_running": ("running_requests", "Samples in the running batch."),
    "vllm:num_requests_waiting": ("waiting_requests", "Samples that wait to run."),
    "vllm:kv_cache_usage_perc": ("cache_usage", "The share of the cache's pages that requests hold, from 0 to 1."),
    "moe_jax:rank_imbalance": ("rank_imbalance", "The busiest rank's expert load over the mean."),
    "moe_jax:expert_cache_hit_rate": ("expert_cache_hit_rate", "The share of needed experts that were in memory."),
}
_COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Prompt tokens."),
    "vllm:generation_tokens": ("generated_tokens", "Generated tokens."),
    "vllm:prefix_cache_queries": ("prompt_tokens", "Prompt tokens that were looked for in the cache."),
    "vllm:prefix_cache_hits": ("cached_tokens", "Those that were found."),
    "vllm:num_preemptions": ("preemptions", "Preemptions."),
    "vllm:spec_decode_num_draft_tokens": ("draft_tokens", "Drafts that were checked."),
    "vllm:spec_decode_num_accepted_tokens": ("accepted_tokens", "Those that were right."),
    "moe_jax:balancer_slots_moved": ("slots_moved", "Expert slots that the balancer has filled anew."),
    "moe_jax:expert_cache_hits": ("expert_cache_hits", "Experts that a step found in the expert cache."),
    "moe_jax:expert_cache_misses": ("expert_cache_misses", "Experts that a step had to bring in."),
    "moe_jax:expert_bytes_read": ("expert_bytes_read", "Bytes of experts that were read from the disk or the host."),
    "moe_jax:handoffs": ("handoffs", "Prompts that a prefill instance computed."),
    "moe_jax:failed_handoffs": ("failed_handoffs", "Attempts at that which failed."),
}
_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5)]
_TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]


class Metrics:
    """One server's registry: histograms of its finished requests, and the engine's `Stats` at each scrape."""

    def __init__(self, stats: Callable[[], Stats], model_name: str) -> None:
        self._stats, self._model_name, self._registry = stats, model_name, CollectorRegistry()
        self._registry.register(self)

        def histogram(name: str, meaning: str, buckets: list[float] | list[int]) -> Histogram:
            whole = Histogram(f"vllm:{name}", meaning, ["model_name"], registry=self._registry, buckets=buckets)
            return whole.labels(model_name)

        self.between_tokens = histogram("inter_token_latency_seconds", "Between a streamed sample's tokens.", _SECONDS)
        self.first_token = histogram("time_to_first_token_seconds", "Until a sample's first token.", _SECONDS)
        self._queue = histogram("request_queue_time_seconds", "Until a prompt first runs.", _SECONDS)
        self._prefill = histogram("request_prefill_time_seconds", "From then until its first token.", _SECONDS)
        self._decode = histogram("request_decode_time_seconds", "From its first token until its last.", _SECONDS)
        self._inference = histogram("request_inference_time_seconds", "Those two together.", _SECONDS)
        self._latency = histogram("e2e_request_latency_seconds", "Until a prompt's last token.", _SECONDS)
        self._per_token = histogram("request_time_per_output_token_seconds", "A later token's mean time.", _SECONDS)
        self._read = histogram("request_prompt_tokens", "A prompt's tokens.", _TOKENS)
        self._written = histogram("request_generation_tokens", "A sample's tokens.", _TOKENS)
        self._longest = histogram("request_max_num_generation_tokens", "A prompt's longest sample's.", _TOKENS)
        self._n = histogram("request_params_n", "A prompt's samples.", _TOKENS)
        self._max_tokens = histogram("request_params_max_tokens", "Its max_tokens, if it has one.", _TOKENS)
        labels = ["model_name", "finished_reason"]
        self._finished = Counter("vllm:request_success", "Finished samples.", labels, registry=self._registry)

    def finished(self, output: RequestOutput, params: SamplingParams) -> None:
        self._queue.observe(output.seconds_in_queue)
        self._prefill.observe(output.seconds_to_first_token - output.seconds_in_queue)
        self._decode.observe(output.seconds - output.seconds_to_first_token)
        self._inference.observe(output.seconds - output.seconds_in_queue)
        self._latency.observe(output.seconds)
        self._read.observe(len(output.prompt_token_ids))
        self._n.observe(params.n)
        if params.max_tokens:
            self._max_tokens.observe(params.max_tokens)
        self._longest.observe(longest := max(len(sample.token_ids) for sample in output.outputs))
        if later := longest - 1:
            self._per_token.observe((output.seconds - output.seconds_to_first_token) / later)
        for sample in output.outputs:
            self._written.observe(len(sample.token_ids))
            self._finished.labels(self._model_name, sample.finish_reason).inc()

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """The registry calls this for the engine's own figures."""
        stats = self._stats()
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, meaning) in table.items():
                family = kind(name, meaning, labels=["model_name"])
                family.add_metric([self._model_name], getattr(stats, field))
                yield family
        meaning = "The (token, expert) pairs that each expert-parallel rank has computed."
        loads = CounterMetricFamily("moe_jax:rank_load", meaning, labels=["model_name", "rank"])
        for rank, pairs in enumerate(stats.rank_pairs):
            loads.add_metric([self._model_name, str(rank)], pairs)
        yield loads
