"""The node agent, which stands in for the kubelet of every node."""
