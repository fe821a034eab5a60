"""The models: networks, published checkpoints, and NPBench's kernels."""
