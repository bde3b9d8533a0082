"""The commands that make Kubernetes objects."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import click

from omnistage.cli.arguments import content_of, file_option, pipelines_in, require_extra
from omnistage.spec.files import objects_in
from omnistage.telemetry.logs import configure_logging
from omnistage.version import __version__
from omnistage_operator.images import NAMES, Images
from omnistage_operator.installation import OPERATOR_NAMESPACE, OPERATOR_SERVICE, Installation, Provider

_PROVIDERS = ["builtin", "keda", "external"]
_NO_SECRET = """\
# The operator also generates the Secret {name}, which is never printed. Without the operator, run:
#   kubectl create secret generic {name} \\
#     --from-literal=stream-secret=$(openssl rand -hex 32) \\
#     --from-literal=control-token=$(openssl rand -hex 32)
"""


def _digests(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    digests = {name: digest for name, _, digest in (value.partition("=") for value in values)}
    for name, digest in digests.items():
        if name not in NAMES or not re.fullmatch("sha256:[0-9a-f]{64}", digest):
            raise click.BadParameter(f"write IMAGE=sha256:<64 hex digits>, for one of {', '.join(NAMES)}")
    return digests


_IMAGE_OPTIONS = (
    click.option("--registry", default="omnistage", show_default=True, help="Where our images are."),
    click.option("--tag", default=__version__, show_default=True, help="Our images' tag."),
    click.option(
        "--pull-policy",
        type=click.Choice(["IfNotPresent", "Always", "Never"]),
        default="IfNotPresent",
        show_default=True,
        help="When nodes pull an image.",
    ),
    click.option("--pull-secret", "pull_secrets", multiple=True, help="An image pull Secret. Repeatable."),
    click.option(
        "--digest",
        "digests",
        multiple=True,
        metavar="IMAGE=DIGEST",
        callback=_digests,
        help="Pins one of our images at that tag, as in gateway=sha256:... Repeatable.",
    ),
    click.option(
        "--operator-namespace", default=OPERATOR_NAMESPACE, show_default=True, help="Where it runs."
    ),
    click.option("--operator-service", default=OPERATOR_SERVICE, show_default=True, help="In front of it."),
)


def _image_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_IMAGE_OPTIONS):
        command = option(command)
    return command


@click.command()
@file_option
@click.option("--provider", type=click.Choice(_PROVIDERS), default="builtin", help="Of autoscaling metrics.")
@click.option("--openshift", is_flag=True, help="Name no user IDs, as the operator does on OpenShift.")
@_image_options
def render(
    file: Path,
    provider: Provider,
    openshift: bool,
    operator_namespace: str,
    operator_service: str,
    **images: Any,
) -> None:
    """Print the objects that the operator would apply."""
    from omnistage_operator.client.yaml_text import to_yaml
    from omnistage_operator.names import secret_name
    from omnistage_operator.observed import Observed
    from omnistage_operator.render import render as render_objects

    content = content_of(file)
    installation = Installation(
        provider, operator_namespace, operator_service, has_keda=provider == "keda", is_openshift=openshift
    )
    objects = []
    for pipeline in pipelines_in(file, content):
        namespace = pipeline.metadata.namespace
        limit_ranges = objects_in(content, "LimitRange", namespace).values()
        observed = Observed(code=objects_in(content, "ConfigMap", namespace), limit_ranges=[*limit_ranges])
        objects += render_objects(pipeline, observed, Images(**images), installation)
        click.echo(_NO_SECRET.format(name=secret_name(pipeline.name)), nl=False)
    click.echo(to_yaml(objects), nl=False)


@click.command()
@click.option("-n", "--namespace", "namespaces", multiple=True, help="Serve only these. Default: all.")
@click.option(
    "--health-port", type=click.IntRange(1, 65_535), help="Serve /healthz and /metrics on this port."
)
@click.option(
    "--provider",
    type=click.Choice(["auto", *_PROVIDERS]),
    default="auto",
    show_default=True,
    help="Of autoscaling metrics. `auto` is KEDA if it is there, and else `builtin`.",
)
@click.option(
    "--metrics-api",
    type=(click.IntRange(1, 65_535), str),
    metavar="PORT CLUSTERROLE",
    help="Serve the external metrics API on this port, under an APIService that this role owns.",
)
@click.option("--leader-elect", "pod", metavar="POD", help="As this pod, act only while holding the Lease.")
@_image_options
def operator(
    namespaces: tuple[str, ...],
    health_port: int | None,
    provider: Provider | Literal["auto"],
    metrics_api: tuple[int, str] | None,
    pod: str | None,
    operator_namespace: str,
    operator_service: str,
    **images: Any,
) -> None:
    """Run the operator, in its pod or from a kubeconfig."""
    require_extra("operator", "kopf", "kubernetes", "cryptography")
    from omnistage_operator.process import CannotRun, Options, run_operator

    configure_logging()
    installation = Installation(namespace=operator_namespace, service=operator_service)
    asked = None if provider == "auto" else provider
    try:
        run_operator(
            Options(namespaces, Images(**images), installation, asked, health_port, metrics_api, pod)
        )
    except CannotRun as error:
        raise click.ClickException(str(error)) from None
