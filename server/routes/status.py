"""The routes for health, metrics, and what a token allows."""

from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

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
        families = {
            outcome: CounterMetricFamily(
                f"gemm_dispatch_{name}", f"The {name} that hosts reported.", labels=["device", "op"]
            )
            for outcome, name in (("hit", "hits"), ("miss", "misses"))
        }
        for (outcome, *labels), calls in sorted(self._service.reports.totals().items()):
            families[outcome].add_metric(labels, calls)
        yield from families.values()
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
    """For Prometheus: hits and misses by device and op, and the hosts that run an old revision."""
    return Response(generate_latest(_Fleet(service)), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/access")
async def access(service: State, request: Request) -> Access:
    """What the request's token allows."""
    role = request.scope["role"]
    return Access(
        read=True, report=role >= needed_role(service.settings, "POST", "/v1/misses"), publish=role is Role.PUBLISHER
    )
