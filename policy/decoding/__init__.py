"""From messages to tokens, and from logits to a reply."""
