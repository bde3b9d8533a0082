apiVersion: v2
name: omnistage
description: Serve omni models on Kubernetes, one stage to a pod.
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
