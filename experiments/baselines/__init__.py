"""Probes, logprobs and other estimators, on the same policy."""
