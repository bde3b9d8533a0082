.PHONY: test-operator-long bench-operator

test-operator-long: $(ENV)  ## More rounds of random edits and kills, and steady load on an HPA
	$(BIN)/pytest -q e2e/test_convergence.py e2e/test_scaling.py -m long

bench-operator: $(ENV)  ## Time a load step, a wake from zero, and 200 pipelines
	$(BIN)/python -m benchmarks.operator_speed
