"""A Kubernetes cluster that needs no container runtime and no root. See `e2e/README.md`."""

from e2e.cluster.client import Cluster, CommandError

__all__ = ["Cluster", "CommandError"]
