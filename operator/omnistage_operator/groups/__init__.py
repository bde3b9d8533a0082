"""Replicas of several pods. A Deployment makes the leaders, and this makes what each leader owns."""
