# Copy this to .github/workflows/, and set the values under `env`. docs/ci.md explains it.
name: meshpass

on: pull_request

permissions:
  contents: read
  pull-requests: write

env:
  PROGRAM: example:gpt
  RECIPE: examples/recipes/dp4-merge4.toml
  BATCH: "8"
  MAX_MEMORY: 16GB
  # The job's folder, if you keep it in the repository.
  STORED_JOB: ""

defaults:
  run:
    shell: bash

jobs:
  rewrite:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Install
        env:
          # A repository variable: a path such as ./vendor/meshpass, or git+URL@COMMIT. meshpass is not on PyPI.
          SOURCE: ${{ vars.MESHPASS_SOURCE }}
        run: |
          pip install "${SOURCE:?set the repository variable MESHPASS_SOURCE}"

      - name: Rewrite
        run: |
          meshpass apply "$PROGRAM" --recipe "$RECIPE" --strict --batch "$BATCH" --max-memory "$MAX_MEMORY" \
            -o "$RUNNER_TEMP/job" --report meshpass-report.html --format markdown > meshpass-report.md

      - name: Check and verify
        run: |
          meshpass check "$RUNNER_TEMP/job"
          meshpass verify "$PROGRAM" "$RUNNER_TEMP/job"

      - name: Compare with the stored job
        if: env.STORED_JOB != ''
        run: |
          meshpass apply "$PROGRAM" --recipe "$RECIPE" -o "$STORED_JOB" --check

      - name: Upload the HTML report
        if: ${{ !cancelled() && hashFiles('meshpass-report.html') != '' }}
        uses: actions/upload-artifact@v4
        with:
          name: meshpass-report
          path: meshpass-report.html

      - name: Post the Markdown report
        if: ${{ !cancelled() && hashFiles('meshpass-report.html') != '' }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
          FROM: ${{ github.event.pull_request.head.repo.full_name }}
        run: |
          cat meshpass-report.md >> "$GITHUB_STEP_SUMMARY"
          # A fork's token cannot comment.
          if [ "$FROM" = "$GITHUB_REPOSITORY" ]; then
            gh pr comment "$NUMBER" --body-file meshpass-report.md --edit-last --create-if-none
          fi
