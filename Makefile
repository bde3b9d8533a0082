# Each target does its own set-up. PYTHON names the interpreter for a new .venv.
PYTHON ?= python3
BIN := .venv/bin
ENV := .venv/installed
TINY_CHAT := .cache/tiny-chat

.PHONY: demo test test-quick test-local test-cluster test-cluster-models test-answers lint models example-models generate lock
.PHONY: preflight-tables

demo: $(ENV)  ## Run the voice pipeline on the CPU, ask it a question aloud, and write answer.wav [CHAT_MODEL=...]
	@$(BIN)/python -m scripts.demo

test: test-quick models  ## All that CI runs: the quick tier, then the next three, two at a time
	$(MAKE) --jobs=2 --keep-going --output-sync test-cluster test-local test-cluster-models

test-local: $(ENV)  ## Real processes and real models. Run `make models` first.
	$(BIN)/pytest -q tests -m "slow and not models and not long"
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q tests -m "models and not long"

test-cluster: $(ENV)  ## The scenarios on the test cluster, with `python` stages
	$(BIN)/pytest -q e2e -m "not models and not long"

test-cluster-models: $(ENV)  ## Those with real models. Run `make models` first.
	$(BIN)/pytest -q e2e -m "models and not long"

test-answers: example-models  ## The tests of real models, with the examples' language model for the tiny one
	HF_HUB_OFFLINE=1 TEST_CHAT_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct \
		$(BIN)/pytest -q tests/models tests/gateway/admin e2e/test_voice.py -m "models and not long"

test-quick: lint  ## Under two minutes: no model and no cluster
	$(BIN)/pytest -q tests -m "not models and not slow and not long"

lint: $(ENV)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

models: $(TINY_CHAT)/model.safetensors | $(ENV)  ## What `make test` needs: Whisper, a voice and a tiny chat model
	$(BIN)/python scripts/fetch_models.py --chat-model $(TINY_CHAT)

example-models: $(ENV)  ## Those of examples/voice.yaml
	$(BIN)/python scripts/fetch_models.py

$(TINY_CHAT)/model.safetensors: scripts/tiny_chat.py | $(ENV)
	$(BIN)/python $< $(TINY_CHAT)

generate: $(ENV)  ## Write the CRD, the JSON schema and docs/fields.md from the spec
	$(BIN)/python scripts/generate.py

preflight-tables: $(ENV)  ## Write the tables of flags, stages and pod fields that `omnistage validate` goes by
	$(BIN)/python -m scripts.preflight_tables

lock: | $(ENV)  ## Bring the lock in line with pyproject.toml
	$(BIN)/uv pip compile --quiet pyproject.toml --extra operator --extra piper --extra grpc --group dev --group cpu \
		--override locks/overrides.txt --universal --python-version 3.11 --generate-hashes --no-annotate \
		--custom-compile-command 'make lock' --output-file locks/dev.txt

include $(wildcard make/*.mk)

$(ENV): locks/dev.txt locks/omni.txt pyproject.toml $(wildcard scripts/install*.sh) scripts/omni_site.py
	PYTHON=$(PYTHON) scripts/install.sh
	touch $@
