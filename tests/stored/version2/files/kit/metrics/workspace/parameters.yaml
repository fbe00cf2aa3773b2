format_version: 2
conditions:
- clean
- bias-0.8
- motion-4.0
- spike-0.5
- misalign-4.0
seed: 3
corruptions_version: 1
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
groups:
- new
- old
min_cases: 2
calibration_curves: true
output: submission
