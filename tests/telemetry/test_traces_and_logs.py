import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import openai
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.running import up, wait_for

pytestmark = pytest.mark.slow

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture(scope="module")
def observed():
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            for resource in export.resource_spans:
                (service,) = (
                    a.value.string_value for a in resource.resource.attributes if a.key == "service.name"
                )
                spans.extend((service, span) for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        settings = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
            "OMNISTAGE_LOG_FORMAT": "json",
        }
        with up(
            Path(__file__).parents[1] / "gateway" / "pipeline.yaml", env=os.environ | settings
        ) as running:
            yield running, spans
        collector.shutdown()


def chat(running, **options):
    messages = [{"role": "user", "content": "private words"}]
    return running.client.chat.completions.create(model="toy", messages=messages, **options)


def test_a_request_is_one_trace_across_processes_under_the_clients_span(observed):
    running, spans = observed
    chat(running, modalities=["text", "audio"], extra_headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})

    def ours():
        found = {(service, span.name): span for service, span in spans if span.trace_id.hex() == TRACE}
        return len(found) == 5 and found

    found = wait_for(ours, 60, lambda: str(spans))
    root = found.pop(("toy-gateway", "POST /v1/chat/completions"))
    assert root.parent_span_id.hex() == PARENT
    assert {span.parent_span_id for span in found.values()} == {root.span_id}
    assert set(found) == {
        ("toy-gateway", "wait for think"),
        ("toy-think", "think"),
        ("toy-gateway", "wait for speak"),
        ("toy-speak", "speak"),
    }


def test_a_failure_is_found_by_its_request_id_and_nothing_quotes_the_prompt(observed):
    running, spans = observed
    with pytest.raises(openai.InternalServerError) as failed:
        chat(running, metadata={"do": "break"})

    def lines():
        records = [
            json.loads(line.partition(" | ")[2]) for line in running.lines if failed.value.request_id in line
        ]
        return len(records) == 3 and {record["logger"]: record for record in records}

    found = wait_for(lines, 60, lambda: running.log)
    assert {record["request"] for record in found.values()} == {failed.value.request_id}
    assert (found["omnistage.access"]["status"], found["omnistage.access"]["stage"]) == (500, "think")
    wait_for(lambda: sum(span.status.code == span.status.STATUS_CODE_ERROR for _, span in spans) == 2, 60)
    assert "hunter2" in found["omnistage.worker.service"]["exception"]
    assert "hunter2" not in str(spans)
    assert "private" not in running.log + str(spans)


def test_the_manual_lists_every_metric_of_a_gateway_and_a_worker(observed):
    from omnistage.worker.metrics import exposition

    load = dict.fromkeys(["computing", "capacity", "busy", "streams", "heldBytes"], 0) | {"stage": "s"}
    pages = httpx.get(f"{observed[0].url}/metrics").text + exposition(load).decode()
    names = {line.split()[2] for line in pages.splitlines() if line.startswith("# TYPE omnistage_")}
    manual = (Path(__file__).parents[2] / "docs" / "observability.md").read_text()
    assert len(names) > 20
    assert {name for name in names if f"`{name}`" not in manual} == set()
