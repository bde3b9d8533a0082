"""A vLLM stage's first token after `idleAction: sleep` and after `stop`, on the test cluster."""

import statistics
import time
from typing import Any

import click

from e2e.cluster.client import Cluster
from e2e.cluster.launch import local_cluster
from e2e.product import OPERATOR_NAMESPACE, install_chart, openai_client, pipeline, row_of, wait_ready

ROUNDS = 5
LOAD_SECONDS = 900
ARGS = {"max-model-len": 256, "dtype": "float32", "enforce-eager": True, "kv-cache-memory-bytes": 1 << 28}


def first_token(cluster: Cluster) -> float:
    with openai_client(cluster, "default", "p", timeout=LOAD_SECONDS) as client:
        client.models.list()
        started = time.monotonic()
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        with client.chat.completions.create(model="p", messages=messages, stream=True) as stream:
            next(chunk for chunk in stream if chunk.choices[0].delta.content)
            return time.monotonic() - started


@click.command()
@click.argument("model")
def main(model: str) -> None:
    """MODEL is a name in the Hugging Face cache, or the whole path of a folder in this checkout."""
    idle = {"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 2}
    timeouts = {"queueTimeoutSeconds": LOAD_SECONDS, "requestTimeoutSeconds": LOAD_SECONDS}
    with local_cluster() as cluster:

        def run(**count: Any) -> None:
            stage = {"name": "think", "output": "text", "vllm": {"model": model, "args": ARGS}, **count}
            cluster.apply("default", pipeline("p", stage, gateway=timeouts))

        cluster.kubectl("create", "namespace", OPERATOR_NAMESPACE)
        install_chart(cluster)
        run(autoscaling=idle | {"idleAction": "sleep"})
        wait_ready(cluster, "default", "p", timeout=LOAD_SECONDS)
        waits = []
        for _ in range(ROUNDS):
            time.sleep(4)  # the status lags behind a wake
            cluster.wait_for(lambda: row_of(cluster, "default", "p", "think").get("sleepingReplicas"))
            waits.append(first_token(cluster))
        run(replicas=0)
        cluster.wait_for(
            lambda: not cluster.get("default", "pods", "-l", "omnistage.io/stage=think")["items"]
        )
        run(autoscaling=idle)
        wait_ready(cluster, "default", "p")
        asleep, stopped = statistics.median(waits), first_token(cluster)
    click.echo(f"first token: {asleep:.2f} s asleep (median of {ROUNDS}, at most {max(waits):.2f} s)")
    click.echo(f"first token: {stopped:.1f} s from zero; ratio {asleep / stopped:.3f} (target 0.1)")


if __name__ == "__main__":
    main()
