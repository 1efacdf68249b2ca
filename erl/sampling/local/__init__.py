"""The sampler that needs nothing but transformers."""
