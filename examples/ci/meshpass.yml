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
  # If PROGRAM is too large to simulate: the same model with few, narrow layers, to verify in its place.
  STAND_IN: ""
  # The stand-in's recipe, if RECIPE names layers or sizes that the stand-in lacks.
  STAND_IN_RECIPE: ""
  # A .npz file of batches for `verify`, if made-up ones will not do.
  FEEDS: ""

defaults:
  run:
    shell: bash

jobs:
  rewrite:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          # HEAD is the pull request merged into the base branch, which is its first parent.
          fetch-depth: 2
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Install
        env:
          # A repository variable: a path such as ./vendor/meshpass, or git+URL@COMMIT. meshpass is not on PyPI.
          SOURCE: ${{ vars.MESHPASS_SOURCE }}
        run: |
          pip install "${SOURCE:?set the repository variable MESHPASS_SOURCE}"

      - name: Rewrite, check and verify
        run: |
          work="$RUNNER_TEMP/meshpass"
          mkdir -p "$work/reports"
          touch "$work/failed.md" "$work/passed.md"

          # Runs a command, and records for the comment that it passed, or how its output began.
          gate() {
            local title=$1
            shift
            if "$@" 2>&1 | tee "$work/log"; then
              echo "$title" >> "$work/passed.md"
            else
              {
                printf '**Failed: %s**\n\n' "$title"
                sed -E '/^(note|warning|passed|wrote):/d' "$work/log" | sed -n '/^$/,$d; 1,6s/^/    /p' | cut -c 1-250
                echo
              } >> "$work/failed.md"
            fi
          }

          verify() {
            local model=$PROGRAM job=$work/new
            if [ -n "$STAND_IN" ]; then
              model=$STAND_IN job=$work/stand-in
              meshpass apply "$model" --recipe "${STAND_IN_RECIPE:-$RECIPE}" --batch "$BATCH" -o "$job" > /dev/null || return
            fi
            meshpass verify "$model" "$job" ${FEEDS:+--feeds "$FEEDS"}
          }

          rewrite=(meshpass apply "$PROGRAM" --recipe "$RECIPE" --batch "$BATCH")
          # The job is written with no limits, so that the comment can show one that is over them.
          gate "the rewrite" "${rewrite[@]}" -o "$work/new"
          if [ -d "$work/new" ]; then
            gate "the limits on warnings and memory" "${rewrite[@]}" --strict --max-memory "$MAX_MEMORY" --report "$work/reports/job.html"
            gate "check" meshpass check "$work/new"
            gate "verify${STAND_IN:+ on the stand-in}" verify
            if [ -n "$STORED_JOB" ]; then
              gate "the stored job" "${rewrite[@]}" -o "$STORED_JOB" --check
            fi
          fi
          test ! -s "$work/failed.md"

      - name: Compare with the base branch
        if: ${{ !cancelled() }}
        run: |
          work="$RUNNER_TEMP/meshpass"
          # Without this file, an earlier step failed before anything was checked.
          test -e "$work/failed.md"
          git worktree add --quiet --detach "$work/base-branch" HEAD^1
          (cd "$work/base-branch" && meshpass apply "$PROGRAM" --recipe "$RECIPE" --batch "$BATCH" -o "$work/base") || true

          cd "$work"
          {
            cat failed.md
            if [ -s passed.md ]; then
              printf '**Passed:** %s.\n\n' "$(paste -s -d , passed.md | sed 's/,/, /g')"
            fi
            if [ -d new ] && [ -d base ]; then
              meshpass diff base new --batch "$BATCH" --format html > reports/changes.html
              meshpass diff base new --batch "$BATCH" --format markdown
            elif [ -d new ]; then
              printf 'The base branch gives no job, so this compares the model with the new job.\n\n'
              (cd "$GITHUB_WORKSPACE" && meshpass apply "$PROGRAM" --recipe "$RECIPE" --batch "$BATCH" --format markdown)
            fi
          } > comment.md

      - name: Upload the HTML reports
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: meshpass-reports
          path: ${{ runner.temp }}/meshpass/reports
          if-no-files-found: ignore

      - name: Post the comment
        if: ${{ !cancelled() }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
          FROM: ${{ github.event.pull_request.head.repo.full_name }}
        run: |
          comment="$RUNNER_TEMP/meshpass/comment.md"
          cat "$comment" >> "$GITHUB_STEP_SUMMARY"
          # A fork's token cannot comment.
          if [ "$FROM" = "$GITHUB_REPOSITORY" ]; then
            gh pr comment "$NUMBER" --body-file "$comment" --edit-last --create-if-none
          fi
