import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.running import wait_for

pytestmark = pytest.mark.slow

WEIGHTS = os.urandom(1 << 20)
REPLICA = """
import errno, fcntl, sys

def no_locks(*arguments):
    raise OSError(errno.ENOLCK, "No locks available")

if sys.argv[1] == "fails":
    fcntl.flock = no_locks
from huggingface_hub import hf_hub_download
from omnistage.engines import model_cache

model_cache.LEASE_SECONDS = float(sys.argv[2])
model_cache.share_safely()
sys.stdout.buffer.write(open(hf_hub_download("a/b", "model.safetensors"), "rb").read())
"""


class Hub(BaseHTTPRequestHandler):
    """Sends half of the file, and the rest once the test says so."""

    def do_HEAD(self):
        self.send_response(200)
        for name, value in {"X-Repo-Commit": "a" * 40, "ETag": '"b"', "Content-Length": len(WEIGHTS)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.server.calls.append(self.command)

    def do_GET(self):
        if "/resolve/" not in self.path:
            return self.send_error(404)
        self.do_HEAD()
        self.wfile.write(WEIGHTS[:1000])
        self.server.go_on.wait(100)
        return self.wfile.write(WEIGHTS[1000:])


@pytest.fixture
def hub(tmp_path):
    replicas = []

    def start(flock, lease_seconds=30):
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        env |= {"HF_HUB_DOWNLOAD_TIMEOUT": "100", "HF_HUB_ETAG_TIMEOUT": "100", "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", REPLICA, flock, str(lease_seconds)]
        replicas.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE))
        return replicas[-1]

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.calls, server.go_on, server.start = [], threading.Event(), start
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.go_on.set()
        server.shutdown()
        for replica in replicas:
            replica.kill()
            replica.wait()


@pytest.mark.parametrize("flock", ["works", "fails"])
def test_replicas_that_start_together_download_once(hub, flock):
    replicas = [hub.start(flock) for _ in range(3)]
    wait_for(lambda: hub.calls.count("HEAD") == 3 and "GET" in hub.calls, 90)
    hub.go_on.set()
    assert [replica.communicate()[0] == WEIGHTS for replica in replicas] == [True] * 3
    assert hub.calls.count("GET") == 1


def test_without_flock_a_replica_that_died_downloading_blocks_no_other(hub):
    first = hub.start("fails", 2)
    wait_for(lambda: "GET" in hub.calls, 90)
    first.kill()
    hub.go_on.set()
    assert hub.start("fails", 2).communicate()[0] == WEIGHTS
