# What `segrely study --model model.py` hashes, and `segrely benchmark build` packs.
files: [tissues.json]
