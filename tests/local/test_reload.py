"""`omnistage up --reload`"""

import httpx
import pytest
import yaml

from tests.running import up, wait_for
from tests.simulation import pipeline_of

pytestmark = pytest.mark.slow

STAGE = """
from omnistage import Engine, Text
{imports}

class Stage(Engine):
    def __init__(self, end=""):
        self.end = end

    async def generate(self, request):
        yield Text("".join([chunk.text async for chunk in request.input]) + {mark} + self.end)
"""


def write_pipeline(folder, *names, **options):
    stages = [
        {
            "name": name,
            "inputs": [before],
            "python": {"class": f"{name}:Stage", "options": options.get(name, {})},
        }
        for before, name in zip(("request", *names), names, strict=False)
    ]
    stages[-1]["output"] = "text"
    (folder / "p.yaml").write_text(yaml.safe_dump(pipeline_of(*stages).manifest()))


def test_only_what_an_edit_outdates_restarts_and_a_broken_edit_changes_nothing(tmp_path):
    (tmp_path / "first.py").write_text(STAGE.format(imports="", mark="'1'"))
    (tmp_path / "second.py").write_text("import nothing_of_the_kind")
    (tmp_path / "marks.py").write_text("MARK = 'a'")
    write_pipeline(tmp_path, "first", "second")
    mended = STAGE.format(imports="import marks", mark="marks.MARK")

    def mend(running):
        wait_for(lambda: "nothing_of_the_kind'" in running.log and "first" in running.pids())
        (tmp_path / "second.py").write_text(mended)

    with up(tmp_path / "p.yaml", flags=["--reload"], meanwhile=mend) as running:

        def answer():
            body = {"messages": [{"role": "user", "content": ">"}]}
            reply = httpx.post(f"{running.url}/v1/chat/completions", json=body, timeout=30)
            return reply.json()["choices"][0]["message"]["content"]

        def restarted_by(edit, outcome="Reloaded"):
            before, count = running.pids(), running.log.count(outcome)
            edit()
            wait_for(lambda: answer() and running.log.count(outcome) > count, what=lambda: running.log)
            return {name for name, pid in running.pids().items() if pid != before.get(name)}

        def saving(name, text):
            return lambda: (tmp_path / name).write_text(text)

        wait_for(lambda: "Reloaded" in running.log)
        assert answer() == ">1a"
        assert (restarted_by(saving("marks.py", "MARK = 'b'")), answer()) == ({"second"}, ">1b")
        for name, text, shown in (("marks.py", "MARK = ", "SyntaxError"), ("p.yaml", "a: [", "p.yaml:1: ")):
            assert (restarted_by(saving(name, text), "The edit is not applied"), answer()) == (set(), ">1b")
            assert shown in running.log

        def mend_both():
            (tmp_path / "marks.py").write_text("MARK = 'c'")
            write_pipeline(tmp_path, "first", "second", second={"end": "!"})

        assert (restarted_by(mend_both), answer()) == ({"second"}, ">1c!")
        assert restarted_by(lambda: write_pipeline(tmp_path, "first")) == {"gateway"}
        wait_for(lambda: answer() == ">1")
