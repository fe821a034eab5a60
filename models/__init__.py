"""The models that doccc is checked and timed on, and the programs that do so. See the Makefile."""
