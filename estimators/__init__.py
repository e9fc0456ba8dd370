"""Confidence from elsewhere: logprobs, probes, MICE and recalibration."""
