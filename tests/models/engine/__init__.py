"""vllm engines in the tests' own process, where a test can read, cut and change what passes between them."""
