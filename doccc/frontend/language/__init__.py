"""The front end for transformers' language models: their own code, around a cache that is state."""
