"""The CPU's recipes, and the parts that they share."""
