account: my-lab
partition: gpu
time: 12h
gpus: 1
cpus: 4
memory_gb: 16
at_once: 2
retries: 1
setup: [module load cuda]
sbatch: {constraint: a100, qos: long}
