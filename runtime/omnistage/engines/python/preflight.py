"""What `omnistage validate` can know of a user's class. It reads the code, and never runs it."""

import ast
from collections.abc import Iterator
from importlib.util import find_spec

from omnistage.engines.python.descriptor import PythonSource
from omnistage.spec.faults import Fault, suggest
from omnistage.spec.pipeline import OmniPipeline
from omnistage.spec.preflight.surroundings import Surroundings
from omnistage.spec.stage import Stage

_CLASS = ("python", "class")


def faults(
    source: PythonSource, stage: Stage, pipeline: OmniPipeline, surroundings: Surroundings
) -> Iterator[Fault]:
    module, _, name = source.class_.partition(":")
    paths = [f"{module.replace('.', '/')}{end}" for end in (".py", "/__init__.py")]
    # A `podTemplate` can bring an image or a volume of its own.
    pod = (stage.pod_template or {}).get("spec")
    has_own = bool(stage.image) or (isinstance(pod, dict) and bool(pod.keys() & {"containers", "volumes"}))
    local = next((path for each in paths if (path := surroundings.folder / each).is_file()), None)
    if source.config_map_ref and (found := surroundings.config_maps.get(source.config_map_ref.name)):
        files = found.get("data") if isinstance(found.get("data"), dict) else {}
        if isinstance(code := files.get(paths[0]), str):
            yield from _class_faults(source, code, paths[0])
        elif has_own or found.get("binaryData"):
            yield Fault(_CLASS, f"that the image has the module {module!r}", is_doubt=True)
        else:
            hint = suggest(paths[0], files, "add it there")
            yield Fault(_CLASS, f"the ConfigMap {source.config_map_ref.name!r} has no {paths[0]}; {hint}")
        return
    if not (has_own or source.config_map_ref):
        fix = "in a cluster its code must come from `python.configMapRef` or the stage's `image`"
        if surroundings.is_for_cluster:
            yield Fault(("python",), fix)
        else:
            yield Fault(("python",), f"where it is to run: {fix}. --cluster holds it to that", is_doubt=True)
    if local:
        yield from _class_faults(source, local.read_bytes(), local.name)
    elif has_own or source.config_map_ref or _is_installed(module):
        yield Fault(_CLASS, f"that {module!r} has {name!r}, since its code is not here", is_doubt=True)
    else:
        hint = suggest(module, (file.stem for file in surroundings.folder.glob("*.py")), "put it there")
        yield Fault(_CLASS, f"there is no module {module!r} beside this file; {hint}")


def _is_installed(module: str) -> bool:
    return find_spec(module.partition(".")[0]) is not None  # a dotted name would import its package


def _class_faults(source: PythonSource, code: str | bytes, file: str) -> Iterator[Fault]:
    name = source.class_.partition(":")[2]
    try:
        tree = ast.parse(code)
    except (SyntaxError, ValueError) as error:
        yield Fault(_CLASS, f"{file} is not valid Python: {error}")
        return
    classes = {node.name: node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    others = {node.asname or node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}
    others |= {
        node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    others |= {
        node.name for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "__getattr__"
    }
    if found := classes.get(name.rpartition(".")[2]):
        yield from _option_faults(source, found)
    elif others & {name.partition(".")[0], "*", "__getattr__"}:
        yield Fault(_CLASS, f"that {name!r} is an Engine, since {file} does not define it", is_doubt=True)
    else:
        yield Fault(
            _CLASS, f"{file} has no class {name!r}; {suggest(name, classes) if classes else 'it has none'}"
        )


def _option_faults(source: PythonSource, class_: ast.ClassDef) -> Iterator[Fault]:
    init = next((n for n in class_.body if isinstance(n, ast.FunctionDef) and n.name == "__init__"), None)
    is_plain = [ast.unparse(base).rpartition(".")[2] for base in class_.bases] == ["Engine"]
    if class_.decorator_list or not (init or is_plain):
        if source.options:
            yield Fault(("python", "options"), f"that {class_.name} takes them", is_doubt=True)
        return
    required: dict[str, bool] = {}
    if init:
        positional, defaults = init.args.args, len(init.args.defaults)
        required = {each.arg: n < len(positional) - defaults for n, each in enumerate(positional) if n}
        keywords = zip(init.args.kwonlyargs, init.args.kw_defaults, strict=True)
        required |= {each.arg: default is None for each, default in keywords}
    for option in () if init and init.args.kwarg else source.options.keys() - required.keys():
        hint = suggest(option, required) if required else "it takes none"
        yield Fault(("python", "options", option), f"{class_.name} has no such option; {hint}")
    for option in (name for name in required if required[name] and name not in source.options):
        yield Fault(("python", "options"), f"{class_.name} needs the option {option!r}")
