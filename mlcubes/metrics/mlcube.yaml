# Written by scripts/write_cube_configs.py.
name: segrely-metrics
description: Scores segmentation, calibration and error detection. Only aggregates leave the site.
platform:
  accelerator_count: 0
docker:
  image: localhost/segrely-metrics:0.2.0
  build_strategy: auto
  build_context: ../..
  build_file: mlcubes/metrics/Dockerfile
  cpu_args: --rm --network none --user $(id -u):$(id -g)
  gpu_args: --rm --network none --user $(id -u):$(id -g) --gpus all
singularity:
  image: segrely-metrics-0.2.0.sif
  image_dir: ${runtime.root}/workspace/.image
  build_file: docker-archive:${runtime.root}/workspace/.image/segrely-metrics-0.2.0.tar
  build_args: ''
  run_args: -eC --net --network none
tasks:
  evaluate:
    parameters:
      inputs:
        predictions:
          type: directory
          default: predictions/
          opts: ro
        labels:
          type: directory
          default: labels/
          opts: ro
        parameters_file:
          type: file
          default: parameters.yaml
          opts: ro
      outputs:
        output_path:
          type: file
          default: results/results.yaml
          opts: rw
        local_outputs_path:
          type: directory
          default: local/
          opts: rw
