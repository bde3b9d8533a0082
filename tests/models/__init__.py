"""Tests of real models on the CPU."""
