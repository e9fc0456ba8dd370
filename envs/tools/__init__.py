"""Requests answered with a tool call."""
