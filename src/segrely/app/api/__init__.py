"""The public functions, one module for each group of the help.

Each settles its arguments, and imports its step only when it runs.
"""
