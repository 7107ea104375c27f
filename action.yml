name: specdec gate
description: Gate a llama.cpp build on speculative decoding speed and output.

inputs:
  server:
    description: The new build, as a path, conda:N, github:bN or github:latest.
    required: true
  against:
    description: The old build. A stored baseline serves too, but says little about speed.
    required: true
  suite:
    description: A shipped suite or a TOML file.
    default: default
  budget:
    description: How long to measure.
    default: 9m
  tolerance:
    description: The loss that may pass. On a Linux runner the builds share a core, so 0.02 can be decided.
    default: ""
  out:
    description: The results folder.
    default: reports/gate
  strict:
    description: Fail when the gate is undecided. With "false", only a regression or a failure does.
    default: "true"

outputs:
  comment:
    description: A Markdown file to post on the pull request.
    value: ${{ inputs.out }}/ci/comment.md

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      id: python
      with:
        python-version: "3.12"
        update-environment: false
    - name: Install pytest-specdec
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        # Off GitHub's own runners, this Python finds libpython by this variable alone.
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        "$PYTHON" -m venv "$RUNNER_TEMP/specdec-venv"
        "$RUNNER_TEMP/specdec-venv/bin/pip" install --quiet "$GITHUB_ACTION_PATH"
    - name: Cache the builds and models
      uses: actions/cache@v4
      with:
        path: ${{ runner.temp }}/specdec-cache
        key: specdec-${{ runner.os }}-${{ runner.arch }}-${{ inputs.suite }}-${{ hashFiles(inputs.suite) }}
    # A cache can't be changed, and is saved only by a job that passes. So: one for each run.
    - name: Restore the history
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/specdec-history
        key: specdec-history-${{ github.workflow }}-${{ inputs.suite }}-run-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: specdec-history-${{ github.workflow }}-${{ inputs.suite }}-run-
    - name: Gate
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        SERVER: ${{ inputs.server }}
        AGAINST: ${{ inputs.against }}
        SUITE: ${{ inputs.suite }}
        BUDGET: ${{ inputs.budget }}
        TOLERANCE: ${{ inputs.tolerance }}
        OUT: ${{ inputs.out }}
        STRICT: ${{ inputs.strict }}
        GITHUB_TOKEN: ${{ github.token }}
        SPECDEC_CACHE: ${{ runner.temp }}/specdec-cache
        HF_HUB_CACHE: ${{ runner.temp }}/specdec-cache/hub
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        words=(--server "$SERVER" --against "$AGAINST" --suite "$SUITE" --budget "$BUDGET" --out "$OUT")
        if [ -n "$TOLERANCE" ]; then words+=(--tolerance "$TOLERANCE"); fi
        if [ "$STRICT" = false ]; then words+=(--no-strict); fi
        "$RUNNER_TEMP/specdec-venv/bin/specdec" gate "${words[@]}" \
          --history "$RUNNER_TEMP/specdec-history/history.jsonl"
    - name: Save the history
      if: ${{ !cancelled() }}
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/specdec-history
        key: specdec-history-${{ github.workflow }}-${{ inputs.suite }}-run-${{ github.run_id }}-${{ github.run_attempt }}
