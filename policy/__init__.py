"""The served model: chat tokens, cache, sampling and logprobs."""
