"""The measures of a confidence, with their intervals."""
