name: Prepare the runner
description: Python, room for torch, and the models of earlier runs

runs:
  using: composite
  steps:
    - name: Make room for torch's CUDA build, which takes 5.5 GB
      shell: bash
      run: |
        sudo rm -rf /usr/local/lib/android /usr/share/dotnet
        echo PIP_NO_CACHE_DIR=1 >>"$GITHUB_ENV"
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
    - uses: actions/cache@v4
      with:
        path: ~/.cache/huggingface/hub
        # A cache is never updated: raise the number when the tests take another model.
        key: models-1-${{ github.job }}
        restore-keys: models-
