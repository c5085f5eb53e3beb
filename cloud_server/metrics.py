"""The server's Prometheus metrics. Labels come from fixed sets, served names and the bounded list of devices."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily

from shared import wire
from shared.messages import DeviceStatus

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_SIZES = (1, 2, 4, 8, 16, 32, 64)


def as_text(families: Iterable[Metric], devices: Iterable[DeviceStatus]) -> bytes:
    """Writes the processes' metrics, and those of the devices, in Prometheus's text format."""

    def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(name, meaning, labels=["device", "model", *labels])

    status = gauge("cutline_device_status", "1 for the status that a device has now.", "status")
    down = gauge("cutline_source_down", "1 for each camera that a running device has lost.", "source")
    agreement = gauge("cutline_audited_agreement", "Of drafts, with its 95% interval.", "bound")
    drafting = gauge("cutline_drafting", "0 while a device answers exactly.")
    for device in devices:
        whose = [device.name, device.model or ""]
        status.add_metric([*whose, device.status], 1)
        for source in set(device.sources_down) if device.problems else ():
            down.add_metric([*whose, source], 1)
        if audited := device.audited:
            drafting.add_metric(whose, audited.drafting)
            bounds = {"mean": audited.agreement, "low": audited.low, "high": audited.high}
            for bound, value in bounds.items() if audited.agreement is not None else ():
                agreement.add_metric([*whose, bound], value or 0)
    return generate_latest(SimpleNamespace(collect=lambda: [*families, status, down, agreement, drafting]))


class Metrics:
    """The counters, gauges and histograms of one server process."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter, gauge = partial(Counter, registry=self.registry), partial(Gauge, registry=self.registry)
        histogram = partial(Histogram, buckets=_SECONDS, registry=self.registry)
        self._total = histogram("cutline_request_seconds", "From a body's last byte to its reply.", ["model"])
        self._stages = histogram("cutline_stage_seconds", "Latency by stage.", ["model", "stage"])
        self._bytes = counter("cutline_bytes", "Bytes of inference bodies.", ["model", "direction"])
        self._answered = counter("cutline_requests", "Inference requests answered.", ["model"])
        self.errors = counter("cutline_errors", "Requests refused or failed.", ["code"])
        self.batch_size = histogram("cutline_batch_size", "Requests run together.", buckets=_SIZES)
        self.gpu_memory = gauge("cutline_gpu_memory_bytes", "Of a CUDA device.", ["kind"])
        self.queue_length = gauge("cutline_queue_length", "Requests waiting to run.")
        self.queue_bytes = gauge("cutline_queue_bytes", "Bytes of the requests being held.")

    def answered(self, model: str, reply: wire.Reply, received_bytes: int, sent_bytes: int) -> None:
        stages = {"receive": reply.receive_ms, "queue": reply.queue_ms, "compute": reply.compute_ms}
        for stage, time_ms in stages.items():
            self._stages.labels(model, stage).observe(time_ms / 1000)
        self._total.labels(model).observe(reply.server_ms / 1000)
        self._bytes.labels(model, "received").inc(received_bytes)
        self._bytes.labels(model, "sent").inc(sent_bytes)
        self._answered.labels(model).inc()
