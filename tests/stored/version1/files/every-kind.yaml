conditions: [noise-0.1, bias-0.8, blur-1.0, gamma-1.25, rician-0.5, motion-4, ghosting-0.2,
             spike-0.5, thick-20, misalign-4, rangenoise-0.02, missing-t1c]
draws: {bias-0.8: 2}
voxels: 20000
decisions: full
