"""The `score` command: masks against references, as two files or two folders."""
