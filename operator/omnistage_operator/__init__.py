"""The Kubernetes operator for OmniPipelines."""
