"""vLLM-Omni's private interfaces are as engines/vllm_omni knows them."""

import json
from importlib.metadata import entry_points

import pytest

from omnistage.engines.vllm.faults import SetupError
from omnistage.engines.vllm_omni import pin, plugins
from scripts.omni_interfaces import DIGESTS, digest_of
from tests.engines.vllm_omni.tiny import ROOT


def test_no_interface_that_we_rely_on_has_changed():
    known = json.loads(DIGESTS.read_text())
    changed = [name for name, digest in known.items() if digest == "gone" or digest_of(name) != digest]
    assert not changed, "adapt engines/vllm_omni to these, then run scripts/omni_interfaces.py"


@pytest.mark.parametrize("group", ["vllm.general_plugins", "vllm_omni.general_plugins"])
def test_schedulers_and_ranks_each_find_our_connector(group):
    assert entry_points(group=group)["omnistage"].load() is plugins.register


@pytest.mark.parametrize("file", ["pyproject.toml", "locks/omni.txt"])
def test_the_pin_is_the_same_everywhere(file):
    assert f"vllm-omni=={pin.VLLM_OMNI}" in (ROOT / file).read_text()


@pytest.mark.parametrize(("omni", "vllm"), [("0.31.0", "0.30.0"), ("0.30.0", "0.29.1")])
def test_another_version_is_refused_by_name(monkeypatch, omni, vllm):
    monkeypatch.setattr(pin, "version", lambda package: omni if package == "vllm-omni" else vllm)
    with pytest.raises(SetupError, match=f"finds vLLM-Omni {omni} on vLLM {vllm}"):
        pin.check_versions()
