"""A Kubernetes cluster that needs no container runtime and no root. See `e2e/README.md`."""
