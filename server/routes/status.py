"""The routes for health, metrics, and what a token allows."""

from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tuning_tables.traffic import METRICS

from ..admission import Role, needed_role
from ..schemas import Access
from ..service import Service
from .common import State

router = APIRouter(tags=["status"])


class _Fleet(Collector):
    """The fleet's Prometheus metrics. They come from the database, so every worker and replica gives the same."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        totals = sorted(self._service.reports.totals().items())
        for count, (name, meaning) in METRICS.items():
            family = CounterMetricFamily(name, meaning)
            for labels, counts in totals:
                given = {label: value for label, value in labels._asdict().items() if value}
                family.add_sample(f"{name}_total", given, counts[count])
            yield family
        is_off = not self._service.switch.on
        yield GaugeMetricFamily("gemm_dispatch_switched_off", "1 while hosts start without gemm-dispatch.", is_off)
        hosts = self._service.hosts()
        behind = sum(bool(host.behind or host.graphs_behind) for host in hosts)
        yield GaugeMetricFamily("gemm_dispatch_hosts", "Hosts that reported in the last hour.", len(hosts))
        yield GaugeMetricFamily("gemm_dispatch_hosts_behind", "Those that run an old revision.", behind)
        yield GaugeMetricFamily("gemm_dispatch_tables", "Tables on stable.", len(self._service.views["stable"].heads))


@router.get("/healthz")
@router.head("/healthz", include_in_schema=False)
def health(service: State) -> dict[str, str]:
    """Answers 503, with the cause, while the database does not answer or cannot be written."""
    service.database.check_writable()
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(service: State) -> Response:
    """For Prometheus: hits, misses and saved GPU time by model, engine, channel, device and op; and hosts."""
    return Response(generate_latest(_Fleet(service)), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/access")
async def access(service: State, request: Request) -> Access:
    """What the request's token allows."""
    role = request.scope["role"]
    return Access(
        read=True, report=role >= needed_role(service.settings, "POST", "/v1/misses"), publish=role is Role.PUBLISHER
    )
