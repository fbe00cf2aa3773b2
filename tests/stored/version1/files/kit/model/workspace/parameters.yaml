format_version: 1
predictors:
- single
- ensemble
seed: 3
mutual_information: true
mirroring: false
average: probabilities
variant: eager
masks_only: false
pred_scheme: null
max_cpu_hours: 2.0
