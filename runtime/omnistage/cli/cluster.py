"""The commands that make Kubernetes objects."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from omnistage.cli.arguments import content_of, file_option, pipelines_in, require_extra
from omnistage.logs import configure_logging
from omnistage.spec.files import read_objects
from omnistage.version import __version__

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
)


def _image_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_IMAGE_OPTIONS):
        command = option(command)
    return command


@click.command()
@file_option
@_image_options
def render(file: Path, **images: Any) -> None:
    """Print the objects that the operator would apply."""
    from omnistage_operator.images import Images
    from omnistage_operator.observed import Observed
    from omnistage_operator.render import render as render_objects
    from omnistage_operator.yaml_text import to_yaml

    content = content_of(file)
    objects = []
    for pipeline in pipelines_in(file, content):
        code = _config_maps(read_objects(content), pipeline.metadata.namespace)
        objects += render_objects(pipeline, Observed(code=code), Images(**images))
    click.echo(to_yaml(objects), nl=False)


def _config_maps(documents: list[Any], namespace: str | None) -> dict[str, Any]:
    """Those in the file, which the operator would find in the pipeline's namespace."""
    found = {}
    for document in documents:
        match document:
            case {"kind": "ConfigMap", "metadata": {"name": str(name), **rest}}:
                if namespace is None or rest.get("namespace") in (None, namespace):
                    found[name] = document
    return found


@click.command()
@click.option("-n", "--namespace", "namespaces", multiple=True, help="Serve only these. Default: all.")
@click.option("--health-port", type=click.IntRange(1, 65_535), help="Serve /healthz on this port.")
@_image_options
def operator(namespaces: tuple[str, ...], health_port: int | None, **images: Any) -> None:
    """Run the operator, in its pod or from a kubeconfig."""
    require_extra("operator", "kopf", "kubernetes")
    from omnistage_operator.images import Images
    from omnistage_operator.process import CannotStart, run_operator

    configure_logging()
    try:
        run_operator(namespaces, Images(**images), health_port)
    except CannotStart as error:
        raise click.ClickException(str(error)) from None
