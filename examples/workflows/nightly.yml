# Holds llama.cpp's newest release against the one in the file LLAMA_VERSION (b9222), every night.
name: llama.cpp nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - id: builds
        run: echo "old=github:$(tr -cd 'bv.0-9' < LLAMA_VERSION)" >> "$GITHUB_OUTPUT"
      # pytest-specdec as a submodule. OWNER/pytest-specdec@REF works as well.
      - uses: ./pytest-specdec
        with:
          server: github:latest
          against: ${{ steps.builds.outputs.old }}
          budget: 40m
          # Nothing waits on this job, so a night that is too noisy to decide raises no alarm.
          strict: "false"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: specdec
          path: reports/gate
