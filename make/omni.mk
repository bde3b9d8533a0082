.PHONY: test-omni bench-omni bench-overload omni-catalog lock-omni

test-omni: $(ENV)  ## Tiny vLLM-Omni models, beyond what CI has time for
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q tests/engines/vllm_omni e2e/test_omni.py -m long

bench-omni: $(ENV)  ## Time to first audio on a tiny Qwen3-Omni, against vLLM-Omni's own server
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.models.omni

bench-overload: $(ENV)  ## Gaps in speech at twice the load, from a `python` stage and a tiny Qwen3-TTS
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.models.overload

omni-catalog: $(ENV)  ## Write docs/omni-models.md and examples/omni/ from vLLM-Omni's registry
	$(BIN)/python scripts/omni_catalog.py

lock-omni: | $(ENV)  ## Bring locks/omni.txt in line with locks/omni.in
	$(BIN)/uv pip compile --quiet locks/omni.in --no-deps --universal --python-version 3.11 --generate-hashes \
		--no-annotate --custom-compile-command 'make lock-omni' --output-file locks/omni.txt
