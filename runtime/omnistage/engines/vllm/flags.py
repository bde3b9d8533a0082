"""A stage's `args`, read by the parser of `vllm serve`."""

import argparse
import dataclasses
import difflib
import json
from typing import Any, NoReturn

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.exceptions import VLLMError
from vllm.utils.argparse_utils import FlexibleArgumentParser

from omnistage.engines.vllm.descriptor import VllmSource
from omnistage.engines.vllm.disaggregation.connectors import with_kv_role
from omnistage.engines.vllm.faults import SetupError, one_line

TEMPLATE_FLAGS = {"chat_template", "chat_template_content_format", "default_chat_template_kwargs"}
TOOL_FLAGS = {"enable_auto_tool_choice", "tool_call_parser"}
HONOURED = {field.name for field in dataclasses.fields(AsyncEngineArgs)} | TEMPLATE_FLAGS | TOOL_FLAGS
HONOURED -= {"served_model_name"}


def parse_flags(source: VllmSource) -> argparse.Namespace:
    parser = make_arg_parser(FlexibleArgumentParser())
    parser.error = _refuse
    actions: dict[str, argparse.Action] = parser._option_string_actions
    args = with_kv_role(source.args, source.role)
    words = [word for flag, value in args.items() for word in _words(flag, value, actions)]
    flags: argparse.Namespace = parser.parse_args([f"--model={source.model}", *words])
    try:
        validate_parsed_serve_args(flags)
    except (OSError, TypeError, ValueError, VLLMError) as error:
        _refuse(one_line(error))
    return flags


def _words(flag: str, value: Any, actions: dict[str, argparse.Action]) -> list[str]:
    name, dot, key = flag.partition(".")
    action = actions.get(f"--{name}") or actions.get(f"-{name}")
    if action is None:
        known = [option.lstrip("-") for option, other in actions.items() if other.dest in HONOURED]
        close = difflib.get_close_matches(name, known, n=1)
        advice = f"did you mean {close[0]!r}?" if close else "see `vllm serve --help=all`"
        _refuse(f"vLLM has no flag {name!r}; {advice}")
    if action.dest not in HONOURED:
        _refuse(f"{name!r} is a flag of vLLM's HTTP server, which a stage does not run; remove it")
    option = f"--{name}" if f"--{name}" in actions else max(action.option_strings, key=len)
    if value is None:
        return []
    if dot:
        return [f"{option}.{key.replace('-', '_')}={json.dumps(value)}"]
    if action.nargs == 0:
        if not isinstance(value, bool):
            _refuse(f"{name!r} is true or false, not {value!r}")
        return [option] if value else [other for other in action.option_strings if _negates(other, option)]
    if isinstance(value, list) and action.nargs in ("+", "*"):
        return [option, *map(_word, value)] if value else []
    if value is True and action.nargs == "?":
        return [option]
    return [f"{option}={_word(value)}"]


def _negates(one: str, other: str) -> bool:
    return one == f"--no-{other[2:]}" or other == f"--no-{one[2:]}"


def _word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _refuse(message: str) -> NoReturn:
    raise SetupError(f"vllm.args: {' '.join(message.split())}")
