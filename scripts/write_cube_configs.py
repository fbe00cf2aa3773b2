"""Write each cube's mlcube.yaml, container_config.yaml and default parameters again."""

from pathlib import Path

from segrely.app.cubes.description import checkout_files
from segrely.core.runtime.files import write_atomically

for name, text in checkout_files().items():
    write_atomically(Path(__file__).parents[1] / "mlcubes" / name, text)
