"""Metrics, the protocol, the gate and the report."""
