.PHONY: test-operator-long bench-operator test-gpu-budget bench-gpu-budget bench-waking

test-operator-long: $(ENV)  ## More random edits and kills, steady load on an HPA, OpenShift's user IDs, long stalls
	$(BIN)/pytest -q -m long e2e/install/test_admission.py e2e/operator/test_operator.py \
		e2e/operator/test_convergence.py e2e/operator/test_leader.py \
		e2e/operator/test_placement.py e2e/operator/test_scaling.py tests/local/test_up.py

bench-operator: $(ENV)  ## Time a load step, a wake from zero, a takeover, and 200 pipelines
	$(BIN)/python -m benchmarks.operator_speed

test-gpu-budget: $(ENV)  ## GPUs move between stages under load, and an idle stage sleeps, on the test cluster
	$(BIN)/pytest -q e2e/operator/test_scarce_gpus.py

bench-gpu-budget: $(ENV)  ## The operator's split of six GPUs against every fixed one, for text and then speech
	$(BIN)/python -m benchmarks.gpu_budget

bench-waking: models  ## The first token of a vLLM stage that sleeps, against one at zero [MODEL=...]
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.waking $(or $(MODEL),$(abspath $(TINY_CHAT)))
