"""The samples behind the model that ranks Hopper's tiles, how they are taken, and how it is fitted."""
