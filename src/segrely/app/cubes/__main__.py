"""The images' entry point: `python -m segrely.app.cubes CUBE TASK --name=path ...`.

Without a task, the model runs as a BraTS challenge container.
"""

import argparse
from importlib import import_module

from segrely.app.cubes.description import CUBES, MODEL
from segrely.app.cubes.entry import CHALLENGE, run_challenge, run_task

parser = argparse.ArgumentParser(prog="python -m segrely.app.cubes", add_help=False)
parser.add_argument("cube", choices=CUBES)
chosen, rest = parser.parse_known_args()
cube = CUBES[chosen.cube]
if cube == MODEL and rest[:1] in ([], [CHALLENGE]):
    run_challenge(rest[1:])
else:
    run_task(cube, rest, lambda name: getattr(import_module("segrely.app.cubes.tasks"), name))
