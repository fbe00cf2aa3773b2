# Written by scripts/write_cube_configs.py.
format_version: 1
