# Written by scripts/write_cube_configs.py.
format_version: 2
predictors:
- single
- ensemble
seed: 0
mutual_information: false
mirroring: false
average: probabilities
variant: auto
masks_only: false
pred_scheme: null
max_cpu_hours: 2.0
