.PHONY: test-vision test-tensor-parallel test-vllm-newest bench-split

NEWEST := .cache/vllm-newest

test-vision: $(ENV)  ## A model that sees, as encode, prefill and decode stages
	$(BIN)/python scripts/fetch_models.py examples/vision.yaml
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q tests/models/split/test_vision.py

test-tensor-parallel: $(ENV)  ## Prefill and decode with two ranks each
	$(BIN)/pytest -q tests/models/split/test_ranks.py

test-vllm-newest: models $(NEWEST)/installed  ## The vllm engine's tests, on the newest vLLM with a CPU build
	PYTHONPATH=$(abspath $(NEWEST)) HF_HUB_OFFLINE=1 $(BIN)/pytest -q tests/engines tests/models -m "not long" \
		--ignore tests/engines/vllm_omni

bench-split: example-models  ## What splitting prefill from decode adds to the time to the first token
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.models.split

$(NEWEST)/installed: locks/vllm-newest.txt | $(ENV)
	rm -rf $(NEWEST)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(NEWEST) --no-deps --compile-bytecode -r $<
	touch $@

.PHONY: test-compile-cache
test-compile-cache: $(ENV)  ## What vLLM compiles on the CPU serves the next pod
	$(BIN)/pytest -q -s tests/models/test_compile_cache.py

.PHONY: test-adapters test-embeddings test-recurrent
test-recurrent: $(ENV)  ## A split model with Mamba or linear-attention layers is refused
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q tests/engines/test_missing_models.py -m long

test-adapters: models  ## LoRA adapters on a split model, against transformers
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q tests/models/test_adapters.py

test-embeddings: $(ENV)  ## A real embedding model, against transformers
	$(BIN)/python scripts/fetch_models.py examples/embeddings.yaml
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q tests/models/test_embeddings.py
