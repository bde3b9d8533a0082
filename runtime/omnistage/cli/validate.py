import sys
from pathlib import Path

import click

from omnistage.cli.arguments import content_of, file_option, in_lines, pipelines_in
from omnistage.spec.files import locate, objects_in
from omnistage.spec.preflight import preflight
from omnistage.spec.preflight.surroundings import Surroundings


@click.command()
@file_option
@click.option(
    "--cluster/--local",
    default=None,
    help="Where it is to run. Default: a cluster, if it has a namespace or fields that only one heeds.",
)
def validate(file: Path, cluster: bool | None) -> None:
    """Check a file for what would stop a stage at start, and print the stages that serve each route."""
    content, is_valid = content_of(file), True
    for pipeline in pipelines_in(file, content):
        namespace = pipeline.metadata.namespace
        for_pods = any(
            each.image or each.pod_template or each.source.code_config_map for each in pipeline.stages
        )
        surroundings = Surroundings(
            file.absolute().parent,
            objects_in(content, "ConfigMap", namespace),
            bool(namespace or for_pods or pipeline.spec.model_cache) if cluster is None else cluster,
        )
        found = locate(content, pipeline, preflight(pipeline, surroundings))
        if faults := [each for each in found if not each.is_doubt]:
            click.echo(in_lines(file, faults), err=True)
            is_valid = False
            continue
        click.echo(f"{pipeline.name}: valid")
        for route, stages in pipeline.graph.route_stages().items():
            click.echo(f"  {route}: {', '.join(stages)}")
        if found:
            click.echo(in_lines(file, found), err=True)
    sys.exit(0 if is_valid else 1)
