"""What `nodes` asks of a stage's `args`."""

from collections.abc import Iterator, Mapping
from typing import Any

from omnistage.spec.faults import Fault, Path

_OURS = (
    "nnodes",
    "node-rank",
    "master-addr",
    "master-port",
    "data-parallel-address",
    "data-parallel-backend",
    "data-parallel-external-lb",
    "data-parallel-hybrid-lb",
    "data-parallel-rank",
    "data-parallel-rpc-port",
    "data-parallel-size-local",
    "data-parallel-start-rank",
)
BACKEND_FLAG = "distributed-executor-backend"


def flag_faults(args: Mapping[str, Any], nodes: int, ranks: int | None, at: Path) -> Iterator[Fault]:
    """`at` is the path of `args`."""
    for flag in _OURS:
        if flag in args:
            yield Fault((*at, flag), "with `nodes`, omnistage tells each node where it stands; remove it")
    if (backend := args.get(BACKEND_FLAG)) not in (None, "mp", "ray"):
        yield Fault((*at, BACKEND_FLAG), f"only `mp` and `ray` span nodes, not {backend!r:.60}")
    if backend == "ray" and str(args.get("data-parallel-size") or 1) != "1":
        yield Fault((*at, "data-parallel-size"), f"across nodes it needs `mp`; remove `{BACKEND_FLAG}`")
    if ranks is not None and ranks % nodes:
        yield Fault(at, f"its parallel sizes make {ranks} ranks, which {nodes} nodes cannot share equally")
