.PHONY: lock-omni

lock-omni: | $(ENV)  ## Bring locks/omni.txt in line with locks/omni.in
	$(BIN)/uv pip compile --quiet locks/omni.in --no-deps --universal --python-version 3.11 --generate-hashes \
		--no-annotate --custom-compile-command 'make lock-omni' --output-file locks/omni.txt
