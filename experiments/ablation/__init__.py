"""Reward designs compared over seeds."""
