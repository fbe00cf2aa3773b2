# Written by scripts/write_cube_configs.py.
name: segrely-model
description: Runs a model or an ensemble, and writes masks and uncertainty maps.
platform:
  accelerator_count: 0
docker:
  image: localhost/segrely-model:0.2.0
  build_strategy: auto
  build_context: ../..
  build_file: mlcubes/model/Dockerfile
  cpu_args: --rm --network none --user $(id -u):$(id -g)
  gpu_args: --rm --network none --user $(id -u):$(id -g) --gpus all
singularity:
  image: segrely-model-0.2.0.sif
  image_dir: ${runtime.root}/workspace/.image
  build_file: docker-archive:${runtime.root}/workspace/.image/segrely-model-0.2.0.tar
  build_args: ''
  run_args: -eC --net --network none --nv
tasks:
  infer:
    parameters:
      inputs:
        data_path:
          type: directory
          default: data/
          opts: ro
        parameters_file:
          type: file
          default: parameters.yaml
          opts: ro
        additional_files:
          type: directory
          default: additional_files/
          opts: ro
      outputs:
        output_path:
          type: directory
          default: predictions/
          opts: rw
