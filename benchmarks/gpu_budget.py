"""The operator's split of a `gpuBudget` against every fixed one: `make bench-gpu-budget`."""

import time

import click

from e2e.cluster.agent.nodes import node
from e2e.cluster.client import Cluster
from e2e.cluster.launch import local_cluster
from e2e.mixed_traffic import STAGES, Clients, clients_of, ready_replicas, voice, within_budget
from e2e.product import OPERATOR_NAMESPACE, code, install_chart, wait_ready

GPUS = 6
MIXES = {"text": False, "speech": True}
WARM_SECONDS = 4
SECONDS = 12
STEADY_SECONDS = 45
"""Three of the operator's windows."""


def rate_of(clients: Clients) -> float:
    time.sleep(WARM_SECONDS)
    before, started = clients.answers, time.monotonic()
    time.sleep(SECONDS)
    return (clients.answers - before) / (time.monotonic() - started)


def fixed_splits(cluster: Cluster) -> dict[str, dict[int, float]]:
    """Requests a second, by mix and by the replicas of `think`."""
    rates: dict[str, dict[int, float]] = {mix: {} for mix in MIXES}
    for think in range(1, GPUS):
        cluster.apply("default", code(STAGES), voice({"replicas": think}, {"replicas": GPUS - think}))
        wait_ready(cluster, "default", "p", timeout=300)
        for mix, speak in MIXES.items():
            with clients_of(cluster, "default", speak) as clients:
                rates[mix][think] = rate_of(clients)
        figures = ", ".join(f"{mix} {rates[mix][think]:.1f}" for mix in MIXES)
        click.echo(f"fixed at {think} + {GPUS - think}, requests a second: {figures}")
    return rates


def seconds_to_settle(cluster: Cluster) -> float:
    """Until the last change of the counts, which are then left alone for `STEADY_SECONDS`."""
    started = changed = time.monotonic()
    counts = ready_replicas(cluster, "default")
    while (now := time.monotonic()) < changed + STEADY_SECONDS:
        if now > started + 600:
            raise click.ClickException("the counts do not settle")
        time.sleep(2)
        if counts != (counts := ready_replicas(cluster, "default")):
            changed = time.monotonic()
    return changed - started


@click.command()
def main() -> None:
    with local_cluster() as cluster:
        cluster.apply("default", node("gpu-2", gpus=GPUS - 4))
        cluster.kubectl("create", "namespace", OPERATOR_NAMESPACE)
        install_chart(cluster)
        fixed = fixed_splits(cluster)
        cluster.apply("default", voice({"replicas": 1}, {"replicas": 1}))
        wait_ready(cluster, "default", "p", timeout=300)
        cluster.apply("default", within_budget(GPUS))
        wait_ready(cluster, "default", "p", timeout=300)
        with clients_of(cluster, "default", False) as clients:
            for mix in MIXES:
                clients.speak = MIXES[mix]
                seconds, rate = seconds_to_settle(cluster), rate_of(clients)
                think, speak = ready_replicas(cluster, "default")
                click.echo(
                    f"gpuBudget, {mix}: {think} + {speak} after {seconds:.0f} s, "
                    f"{rate:.1f} requests a second, "
                    f"{rate / max(fixed[mix].values()):.2f} of the best split (target 0.9), "
                    f"{rate / fixed[mix][GPUS // 2]:.2f} of the even one (target 1.5)"
                )
        click.echo(f"{clients.answers} requests under the budget, and none failed")


if __name__ == "__main__":
    main()
