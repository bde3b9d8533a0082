import subprocess
from pathlib import Path

import pytest

from e2e.cluster.tools import tool


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_github_workflows_pass_actionlint():
    workflows = list(Path(__file__).parents[2].glob(".github/workflows/*.yaml"))
    assert workflows
    result = subprocess.run([tool("actionlint"), *workflows], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
