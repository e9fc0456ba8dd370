"""Scoring rules and reward designs, as pure functions."""
