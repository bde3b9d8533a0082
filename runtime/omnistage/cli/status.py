import click


@click.command(hidden=True)
def status() -> None:
    raise click.ClickException("not written yet")
