"""Scoring, reranking and self-training tool calls."""
