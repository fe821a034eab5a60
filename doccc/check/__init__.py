"""`doccc check`: compares a library with its model's own framework, and finds where the two part."""
