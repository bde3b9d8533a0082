# What `make test` cannot do without Docker: build on the public bases, and run under a real kubelet.
name: kind

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  scenarios:
    runs-on: ubuntu-24.04 # has Docker and kind
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with: {python-version: "3.11"}
      - run: make test-kind

  images:
    # The job above builds the other three.
    strategy:
      fail-fast: false
      matrix:
        image: [worker-piper, worker-vllm, worker-vllm-cpu, worker-vllm-omni, worker-vllm-omni-cpu]
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - name: Make room for a CUDA base
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/hostedtoolcache
      - run: make images IMAGES=${{ matrix.image }}
