conditions: [bias-0.8, motion-4, spike-0.5, misalign-4]
seed: 3
groups: [old, new]
min_cases: 2
calibration_curves: true
