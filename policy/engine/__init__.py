"""Running the model: the KV cache, attention and CUDA graphs."""
