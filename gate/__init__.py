"""Thresholds on a score: fitting, certifying, applying and auditing them."""
