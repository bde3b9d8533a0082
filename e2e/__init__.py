"""Scenarios that run omnistage on a Kubernetes control plane, and the cluster that they run on."""
