name: Set up softhca
description: Installs the softhca command and its pytest plugin, so that later steps can use an RDMA device
inputs:
  package:
    description: The path or URL of a softhca wheel. Without it, softhca is built from the action's own source.
    default: ""
runs:
  using: composite
  steps:
    - shell: bash
      env:
        PACKAGE: ${{ inputs.package }}
      run: '"$GITHUB_ACTION_PATH/scripts/action"'
