# Gates a pull request that changes the llama.cpp release named in the file LLAMA_VERSION (b9222).
name: llama.cpp bump

on:
  pull_request:
    paths: [LLAMA_VERSION]

permissions:
  contents: read
  pull-requests: write

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
          submodules: true
      - id: builds
        run: |
          echo "old=github:$(git show HEAD^:LLAMA_VERSION | tr -cd 'bv.0-9')" >> "$GITHUB_OUTPUT"
          echo "new=github:$(tr -cd 'bv.0-9' < LLAMA_VERSION)" >> "$GITHUB_OUTPUT"
      # pytest-specdec as a submodule. OWNER/pytest-specdec@REF works as well.
      - uses: ./pytest-specdec
        with:
          server: ${{ steps.builds.outputs.new }}
          against: ${{ steps.builds.outputs.old }}
          # Only Ship lets the bump through. Set strict to "false" to pass an undecided gate too.
      - name: Comment
        if: ${{ !cancelled() && hashFiles('reports/gate/ci/comment.md') != '' && !github.event.pull_request.head.repo.fork }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: gh pr comment "$NUMBER" --body-file reports/gate/ci/comment.md --edit-last --create-if-none
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: specdec
          path: reports/gate
