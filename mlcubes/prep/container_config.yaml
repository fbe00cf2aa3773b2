# Written by scripts/write_cube_configs.py.
container_type: DockerArchive
image: https://example.org/segrely/segrely-prep-0.2.0.tar
tasks:
  prepare:
    input_volumes:
      data_path:
        mount_path: /io/raw
        type: directory
      labels_path:
        mount_path: /io/raw_labels
        type: directory
      parameters_file:
        mount_path: /io/parameters.yaml
        type: file
    output_volumes:
      output_path:
        mount_path: /io/data
        type: directory
      output_labels_path:
        mount_path: /io/labels
        type: directory
      report_file:
        mount_path: /io/report.yaml
        type: file
    run_args:
      command: prepare --data_path=/io/raw --labels_path=/io/raw_labels --parameters_file=/io/parameters.yaml --output_path=/io/data --output_labels_path=/io/labels --report_file=/io/report.yaml
  sanity_check:
    input_volumes:
      data_path:
        mount_path: /io/data
        type: directory
      labels_path:
        mount_path: /io/labels
        type: directory
      parameters_file:
        mount_path: /io/parameters.yaml
        type: file
    run_args:
      command: sanity_check --data_path=/io/data --labels_path=/io/labels --parameters_file=/io/parameters.yaml
  statistics:
    input_volumes:
      data_path:
        mount_path: /io/data
        type: directory
      labels_path:
        mount_path: /io/labels
        type: directory
      parameters_file:
        mount_path: /io/parameters.yaml
        type: file
    output_volumes:
      output_path:
        mount_path: /io/statistics.yaml
        type: file
    run_args:
      command: statistics --data_path=/io/data --labels_path=/io/labels --parameters_file=/io/parameters.yaml --output_path=/io/statistics.yaml
