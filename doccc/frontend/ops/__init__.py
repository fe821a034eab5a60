"""The operators that both front ends map onto, by family. Each is a few lines over the graph builder."""
