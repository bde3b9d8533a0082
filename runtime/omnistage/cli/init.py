"""`omnistage init`"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import yaml

from omnistage.extras import MissingExtra


@click.command()
@click.argument("model")
@click.option("--cpu", is_flag=True, help="With no GPUs and small limits, to run here with `omnistage up`.")
@click.option(
    "--deploy",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A vLLM-Omni deploy file of yours, whose settings to keep.",
)
@click.option("--pipeline", help="One of vLLM-Omni's pipelines, where a model has several.")
@click.option("--trust-remote-code", is_flag=True, help="Run the model's own code, here and in its stages.")
def init(model: str, cpu: bool, deploy: Path | None, pipeline: str | None, trust_remote_code: bool) -> None:
    """Print an OmniPipeline for a vLLM-Omni model: a Hugging Face name, or a folder."""
    from omnistage.engines.vllm.faults import SetupError, one_line
    from omnistage.engines.vllm_omni.life import prepare

    if os.path.isdir(model):
        model = os.path.abspath(model)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")  # it logs errors for guesses that it gets past
    try:
        with _output_to_stderr():
            prepare(model)
            from omnistage.engines.vllm_omni.config.template import write_pipeline
            from omnistage.engines.vllm_omni.config.topology import pipeline_in, topology_of

            pipeline = pipeline or (pipeline_in(deploy) if deploy else None)
            topology = topology_of(model, pipeline, trust_remote_code)
            text = write_pipeline(
                model, topology, cpu=cpu, deploy=deploy, pipeline=pipeline, trusted=trust_remote_code
            )
    except (MissingExtra, SetupError) as error:
        raise click.ClickException(str(error)) from None
    except (yaml.YAMLError, OSError, LookupError, TypeError, ValueError, AttributeError) as error:
        if deploy is None:
            raise
        raise click.ClickException(f"{deploy} is no vLLM-Omni deploy file: {one_line(error)}") from None
    click.echo(text, nl=False)


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """vLLM logs to the standard output, which is for the file alone."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
