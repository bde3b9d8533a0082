"""Fields that say what a pipeline's pods may reach, and who may reach them."""

from typing import Any

from pydantic import Field

from omnistage.spec.base import Model

_OBJECT_NAME = r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"


class SecretReference(Model):
    """A Secret in the pipeline's namespace."""

    name: str = Field(pattern=_OBJECT_NAME, max_length=253)
    """The Secret's name."""
    key: str | None = Field(default=None, pattern=r"^[-._a-zA-Z0-9]+$", max_length=253)
    """The one key to read."""


class ModelCache(Model):
    """A volume that keeps models, and what is compiled for them, between pods."""

    claim_name: str = Field(pattern=_OBJECT_NAME, max_length=253)
    """A PersistentVolumeClaim, mounted at `/models`. To be shared across nodes it must be ReadWriteMany."""
    read_only: bool = False
    """Use only the models that are there already, and never the network."""


class Storage(Model):
    """A volume that the gateways share."""

    claim_name: str = Field(pattern=_OBJECT_NAME, max_length=253)
    """A PersistentVolumeClaim. For gateways on several nodes it must be ReadWriteMany."""


class NetworkPolicy(Model):
    """Who may connect to the stages."""

    enabled: bool = False
    """Admit only the gateway, the operator, and the stages that can read a stage's chunks."""
    extra_ingress: list[dict[str, Any]] = Field(default_factory=list, max_length=64)
    """More ingress rules for every stage, as in a NetworkPolicy: for Prometheus and the like."""
