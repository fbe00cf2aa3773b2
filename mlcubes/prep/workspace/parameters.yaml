# Written by scripts/write_cube_configs.py.
format_version: 1
conditions:
- clean
- noise-0.05
- noise-0.1
- noise-0.2
- bias-0.3
- bias-0.5
- bias-0.8
- blur-0.5
- blur-0.75
- blur-1.0
- gamma-0.8
- gamma-1.25
seed: 0
corruptions_version: 2
convention: brats2023
predictors:
- single
- ensemble
mutual_information: false
voxels: all
decisions: minimum
budgets:
- 0.01
- 0.02
- 0.05
- 0.1
- 0.2
- 0.25
- 0.5
failed_below: 0.7
groups: []
min_cases: 10
