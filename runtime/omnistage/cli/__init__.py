"""The `omnistage` command."""

from importlib import import_module

import click

from omnistage.version import __version__

# Each command is imported when it is called, so that none pays for another's libraries.
_MODULES = {
    "up": "local",
    "validate": "validate",
    "init": "init",
    "status": "status",
    "rpc": "rpc",
    "bench": "bench",
    "plan": "plan",
    "render": "cluster",
    "operator": "cluster",
    "gateway": "pods",
    "worker": "pods",
    "workers": "workers",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = getattr(import_module(f"omnistage.cli.{_MODULES[cmd_name]}"), cmd_name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="omnistage")
def main() -> None:
    """Serve omni models as a graph of stages, on Kubernetes or on this machine."""
