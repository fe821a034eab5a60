"""`python -m doccc`."""

from doccc.cli import main

main()
