"""The one intermediate representation: typed, immutable loop nests over row-major buffers."""
