"""Shipping a trained agent: a chat endpoint, and a folder or a Hub repository that stands alone."""
