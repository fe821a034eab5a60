"""What the checks and the benchmarks share: exports, tolerances, processes, timing and tables."""
