conditions: [noise-0.2, bias-0.8, misalign-2]
draws: {bias-0.8: 2}
min_cases: 2
