"""Reading profiler traces, and splitting them into iterations."""
