preset: clean
decisions: none
groups: [old, new]
min_cases: 2
