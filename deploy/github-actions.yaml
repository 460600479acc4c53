# Tests each push on a real board. Save it as .github/workflows/hardware.yaml in your firmware's repository, and
# change the build, the action and the selector. docs/deploy.md says what the secret and the variable hold.
name: Hardware
on: [push, workflow_dispatch]

permissions:
  contents: read

# A newer push cancels this run, and with it the task, which frees the board.
concurrency:
  group: hardware-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/setup-node@v5
        with: { node-version: 22 }
      - name: Install Muster
        env:
          INSTALL_LINE: ${{ vars.MUSTER_INSTALL }}
        run: |
          MUSTER_PREFIX="$RUNNER_TEMP/muster" sh -c "${INSTALL_LINE:?Set the variable MUSTER_INSTALL.}"
          echo "$RUNNER_TEMP/muster/bin" >> "$GITHUB_PATH"
      - name: Build
        run: make build/firmware.bin
      - name: Test on a board
        env:
          MUSTER_PROFILE: ${{ secrets.MUSTER_PROFILE }}
        # With exec, the runner's signal reaches Muster itself.
        run: >-
          exec muster run flash-and-test --on board=simulated
          --file firmware=build/firmware.bin --out results --label "commit=$GITHUB_SHA"
          --start-within 15m --timeout 10m --attempts 2
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with: { name: results, path: results }
