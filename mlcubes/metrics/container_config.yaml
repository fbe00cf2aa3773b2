# Written by scripts/write_cube_configs.py.
container_type: DockerArchive
image: https://example.org/segrely/segrely-metrics-0.2.0.tar
tasks:
  evaluate:
    input_volumes:
      predictions:
        mount_path: /io/predictions
        type: directory
      labels:
        mount_path: /io/labels
        type: directory
      parameters_file:
        mount_path: /io/parameters.yaml
        type: file
    output_volumes:
      output_path:
        mount_path: /io/results.yaml
        type: file
      local_outputs_path:
        mount_path: /io/local
        type: directory
    run_args:
      command: evaluate --predictions=/io/predictions --labels=/io/labels --parameters_file=/io/parameters.yaml --output_path=/io/results.yaml --local_outputs_path=/io/local
