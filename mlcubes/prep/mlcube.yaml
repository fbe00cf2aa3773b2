# Written by scripts/write_cube_configs.py.
name: segrely-prep
description: Checks a cohort and adds graded corruptions.
platform:
  accelerator_count: 0
docker:
  image: localhost/segrely-prep:0.2.0
  build_strategy: auto
  build_context: ../..
  build_file: mlcubes/prep/Dockerfile
  cpu_args: --rm --network none --user $(id -u):$(id -g)
  gpu_args: --rm --network none --user $(id -u):$(id -g) --gpus all
singularity:
  image: segrely-prep-0.2.0.sif
  image_dir: ${runtime.root}/workspace/.image
  build_file: docker-archive:${runtime.root}/workspace/.image/segrely-prep-0.2.0.tar
  build_args: ''
  run_args: -eC --net --network none
tasks:
  prepare:
    parameters:
      inputs:
        data_path:
          type: directory
          default: raw/
          opts: ro
        labels_path:
          type: directory
          default: raw_labels/
          opts: ro
        parameters_file:
          type: file
          default: parameters.yaml
          opts: ro
      outputs:
        output_path:
          type: directory
          default: data/
          opts: rw
        output_labels_path:
          type: directory
          default: labels/
          opts: rw
        report_file:
          type: file
          default: report/report.yaml
          opts: rw
  sanity_check:
    parameters:
      inputs:
        data_path:
          type: directory
          default: data/
          opts: ro
        labels_path:
          type: directory
          default: labels/
          opts: ro
        parameters_file:
          type: file
          default: parameters.yaml
          opts: ro
      outputs: {}
  statistics:
    parameters:
      inputs:
        data_path:
          type: directory
          default: data/
          opts: ro
        labels_path:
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
          default: statistics/statistics.yaml
          opts: rw
