"""Records what a container engine is asked, and saves an image's name as its archive."""

import json
import subprocess
import sys
from pathlib import Path

path, arguments = Path(sys.argv[1]), sys.argv[2:]
state = json.loads(path.read_text())
state["calls"].append(arguments)
if arguments[-1].startswith("docker-archive:"):
    Path(arguments[-2]).write_text(arguments[-1])
elif arguments[0] == "build":
    context = Path(arguments[-1])
    state["context"] = [str(p.relative_to(context)) for p in context.rglob("*") if p.is_file()]
path.write_text(json.dumps(state))
if arguments[0] == "save":
    Path(arguments[1].removeprefix("--output=")).write_text(arguments[2])
if "--entrypoint=sh" in arguments:  # The image's programs are those in a folder of its name.
    subprocess.run(["/bin/sh", *arguments[-2:]], env={"PATH": arguments[-3]}, check=True)
if state["fail_on"] and all(word in " ".join(arguments) for word in state["fail_on"]):
    sys.exit("no space left on device")
