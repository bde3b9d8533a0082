.PHONY: bench soak

PEERS := .cache/peers
# Peers listen on every address and call home, so all of it runs where there is only loopback.
ALONE := HF_HUB_OFFLINE=1 unshare --user --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh

bench: example-models $(PEERS)/installed .cache/pipecat/installed  ## Us and the peers, in turn: make bench [SUITES="relay tensors"] [ROUNDS=3]
	$(ALONE) $(BIN)/python -m benchmarks $(SUITES) --rounds $(or $(ROUNDS),3) 2>.cache/bench.log \
		|| { tail -n 40 .cache/bench.log; exit 1; }

soak: $(ENV)  ## 100,000 requests, with hang-ups and kills; then the largest requests, under a cap on memory
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.limits.soak

.cache/pipecat/installed: | $(ENV)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) 'pipecat-ai[openai,silero]==1.14.0'
	touch $@

$(PEERS)/installed: benchmarks/peers.txt | $(ENV)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(PEERS)
	$(BIN)/uv pip install --quiet --python $(PEERS) --requirement $<
	touch $@
