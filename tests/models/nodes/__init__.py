"""Replicas of several nodes, on real engines. Each file has a target in make/nodes.mk."""
