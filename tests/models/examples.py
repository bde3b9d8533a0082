from pathlib import Path

import yaml

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name, tmp_path_factory, flags=None):
    """A copy whose requests wait for an engine to start again, however slow the machine is."""
    pipeline = yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())
    pipeline["spec"]["gateway"] = {"queueTimeoutSeconds": 600, "requestTimeoutSeconds": 900}
    for stage in pipeline["spec"]["stages"] if flags else ():
        stage["vllm"]["args"] |= flags
    path = tmp_path_factory.mktemp(name) / "pipeline.yaml"
    path.write_text(yaml.safe_dump(pipeline))
    return path
