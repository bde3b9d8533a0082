"""The optional parts of the distribution."""

from importlib.util import find_spec


class MissingExtra(Exception):
    pass


def check_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MissingExtra(
            f"this needs the `{extra}` extra ({', '.join(missing)} is not installed): "
            f"run `pip install '.[{extra}]'` in omnistage's checkout"
        )
