"""Facts about programs that passes, recipes and the report ask for. Nothing here changes a program."""
