"""The processes that stand in for a pipeline's pods."""

import json
import os
import secrets
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from omnistage.child import LOOPBACK, Child
from omnistage.extras import MissingExtra, check_extra
from omnistage.local.gpus import VISIBLE, find_gpus, share_gpus
from omnistage.spec.base import GATEWAY
from omnistage.spec.configs import SECRET_VARIABLE, WORKER_ENVIRONMENT, GatewayConfig, WorkerConfig
from omnistage.spec.pipeline import OmniPipeline
from omnistage.transport.addresses import join_address, split_address
from omnistage.transport.ports import reserve_port


@dataclass(frozen=True)
class Layout:
    code: Path
    folder: Path
    """For their configuration."""
    listening: int
    secret: str = field(default_factory=lambda: secrets.token_hex(32))

    def children_of(self, pipeline: OmniPipeline) -> tuple[list[Child], list[str]]:
        """Also returns what the user should know. Raises ValueError if it cannot run here."""
        shared = os.environ | {SECRET_VARIABLE: self.secret, "PYTHONUNBUFFERED": "1"}
        # Those that an engine adds have a second replica only to outlast a node.
        written = len(pipeline.spec.stages)
        added = [stage.model_copy(update={"replicas": 1}) for stage in pipeline.stages[written:]]
        stages = [*pipeline.stages[:written], *added]
        gpus = find_gpus() if any(stage.gpu for stage in stages) else []
        shares, notes = share_gpus(stages, gpus)
        children = []
        for stage in stages:
            try:
                check_extra(stage.source.extra, *stage.source.modules)
            except MissingExtra as error:
                raise ValueError(f"stage {stage.name!r}: {error}") from None
            config = self._written(stage.name, WorkerConfig.of(pipeline, stage))
            arguments = ["worker", config, f"--code={self.code}", f"--host={LOOPBACK}", "--port=0"]
            own = {each.name: each.value or "" for each in stage.env if each.value_from is None}
            secrets_of = stage.source.credentials
            from_cluster = [v.name for v in stage.env if v.value_from is not None]
            from_cluster += [name for name, secret in secrets_of.items() if secret and name not in own]
            inherited = {
                name: value
                for name, value in shared.items()
                if name in from_cluster or name not in secrets_of
            }
            if absent := [name for name in from_cluster if name not in os.environ]:
                notes.append(
                    f"Stage {stage.name!r} gets {', '.join(absent)} from the cluster. Here, export it."
                )
            if not stage.replicas:
                notes.append(
                    f"Stage {stage.name!r} has `replicas: 0`, so requests that need it will time out."
                )
            for replica in range(stage.replicas):
                name = _name(stage.name, replica, stage.replicas)
                share = shares.get((stage.name, replica), [])
                group = self._group(name, config, own, share) if stage.nodes > 1 else []
                each = len(share) // stage.nodes
                for rank in range(stage.nodes):
                    devices = {VISIBLE: ",".join(share[rank * each : (rank + 1) * each])} if gpus else {}
                    children.append(
                        Child(
                            [
                                *arguments,
                                "--stream-port=0",
                                *group,
                                *([f"--node-rank={rank}"] if rank else []),
                            ],
                            WORKER_ENVIRONMENT | inherited | devices | own,
                            name=f"{name}/{rank}" if rank else name,
                            stage=stage.name,
                            is_follower=rank > 0,
                        )
                    )
        count = max(1, pipeline.spec.gateway.replicas)
        arguments = [
            "gateway",
            self._written(GATEWAY, GatewayConfig.of(pipeline)),
            f"--socket={self.listening}",
        ]
        children += [
            Child(arguments, shared, [self.listening], name=_name(GATEWAY, i, count), stage=GATEWAY)
            for i in range(count)
        ]
        return children, notes

    def _group(self, *identity: object) -> list[str]:
        """The options by which a replica's nodes meet. They stay while an edit leaves the replica alone."""
        name = sha256(json.dumps(identity).encode()).hexdigest()[:10]
        file = self.folder / f"leader-{name}"
        if not file.exists():
            file.write_text(join_address(LOOPBACK, reserve_port(LOOPBACK)))
        _, port = split_address(file.read_text())
        return [f"--group={name}", f"--group-port={port}", f"--leader-file={file}"]

    def _written(self, name: str, config: WorkerConfig | GatewayConfig) -> str:
        """Named by its content, so that a process's arguments say all that it runs."""
        file = self.folder / f"{name}-{config.revision}.json"
        if not file.exists():
            file.write_text(config.to_json())
        return f"--config={file}"


def _name(stage: str, replica: int, count: int) -> str:
    return stage if count == 1 else f"{stage}.{replica}"
