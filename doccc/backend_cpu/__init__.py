"""The CPU back end: recipes that schedule regions, an emitter that prints them, and the engine's headers."""
