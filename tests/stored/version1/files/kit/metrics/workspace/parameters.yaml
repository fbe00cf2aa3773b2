format_version: 1
conditions:
- clean
- bias-0.8
seed: 3
corruptions_version: 1
convention: brats2023
predictors:
- single
- ensemble
mutual_information: true
voxels: all
decisions: minimum
budgets:
- 0.05
- 0.2
failed_below: 0.6
groups:
- new
- old
min_cases: 2
