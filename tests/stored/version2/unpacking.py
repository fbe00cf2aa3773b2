"""Opening the files that release 2 wrote. `make_files.py` says what each of them is."""

from functools import partial
from pathlib import Path

from tests.release1 import stored

FILES, ARCHIVE = Path(__file__).with_name("files"), stored.ARCHIVE
unpack = partial(stored.unpack, files=FILES)
