"""Programs that compile models, and compare each library with its source framework."""
