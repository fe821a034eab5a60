"""The CUDA back end: recipes, the emitter, and the headers of the kernels and of the engine."""
