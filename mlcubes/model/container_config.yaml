# Written by scripts/write_cube_configs.py.
container_type: DockerArchive
image: https://example.org/segrely/segrely-model-0.2.0.tar
tasks:
  infer:
    input_volumes:
      data_path:
        mount_path: /io/data
        type: directory
      parameters_file:
        mount_path: /io/parameters.yaml
        type: file
      additional_files:
        mount_path: /io/additional_files
        type: directory
    output_volumes:
      output_path:
        mount_path: /io/predictions
        type: directory
    run_args:
      command: infer --data_path=/io/data --parameters_file=/io/parameters.yaml --additional_files=/io/additional_files --output_path=/io/predictions
