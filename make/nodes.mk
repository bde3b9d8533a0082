.PHONY: test-nodes test-nodes-cluster test-nodes-omni test-ray test-nixl

test-nodes: $(TINY_CHAT)/model.safetensors  ## Replicas of two nodes on real vLLM, under `omnistage up`
	$(ALONE) $(BIN)/pytest -q tests/models/nodes/test_groups.py

test-nodes-cluster: $(TINY_CHAT)/model.safetensors  ## Groups on the test cluster: their life, and real ranks
	$(BIN)/pytest -q e2e/operator/test_groups.py e2e/test_nodes.py -k "not nixl"

test-nodes-omni: $(ENV)  ## A tiny omni model whose thinker has two nodes
	$(ALONE) $(BIN)/pytest -q tests/models/nodes/test_omni.py

test-ray: $(TINY_CHAT)/model.safetensors .cache/ray/installed  ## Groups on Ray, with CPUs that pass for GPUs
	PYTHONPATH=$(abspath .cache/ray) $(ALONE) $(BIN)/pytest -q tests/models/nodes/test_ray.py

test-nixl: $(TINY_CHAT)/model.safetensors .cache/nixl/installed  ## vLLM's NixlConnector between two stages, over TCP
	PYTHONPATH=$(abspath .cache/nixl) $(ALONE) $(BIN)/pytest -q tests/models/split/test_nixl.py
	$(BIN)/pytest -q e2e/test_nodes.py -k nixl

.cache/ray/installed .cache/nixl/installed: .cache/%/installed: locks/%.txt | $(ENV)
	rm -rf $(@D)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(@D) --no-deps -r $<
	touch $@
