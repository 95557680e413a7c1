# A project's kernels, from its recording to a static index. Other repositories call it, as `strata-build init` writes.
name: Build kernels

on:
  workflow_call:
    inputs:
      strata-kernels:
        description: >-
          The address of its wheel, or git+https://...@COMMIT. By default, the variable STRATA_KERNELS_URL. It is never
          installed by its name, under which an index may hold a stranger's package.
        type: string
      project:
        description: The folder with the project's settings.
        type: string
        default: .
      python:
        type: string
        default: "3.12"
      torch:
        description: The release that the recording was made with.
        type: string
      triton:
        description: The release that the recording was made with.
        type: string
      requirements:
        description: Arguments for pip, for whatever else the workload and the kernels' modules import.
        type: string
      build-library:
        description: A command that writes the library's own wheels into beside/, for the index to carry.
        type: string
      gpu-runner:
        description: The label of a runner that compares the wheels with plain Triton. By default, the variable GPU_RUNNER.
        type: string
      simulate:
        description: Whether an ordinary runner compares them on simulated cards, where no GPU runner does.
        type: boolean
        default: true
      pypi:
        description: Whether a tag also uploads the kernels' wheels to PyPI.
        type: boolean
        default: false
    secrets:
      pypi-token:
        description: PyPI's trusted publishing does not work from a reusable workflow.
        required: false

permissions: {}

env:
  SOURCE: ${{ inputs.strata-kernels || vars.STRATA_KERNELS_URL }}
  TORCH: ${{ inputs.torch }}
  TRITON: ${{ inputs.triton }}
  REQUIREMENTS: ${{ inputs.requirements }}
  TAG: ${{ github.ref_type == 'tag' && github.ref_name || '' }}

jobs:
  plan:
    name: check the recording
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    defaults: &in-project
      run:
        working-directory: ${{ inputs.project }}
    outputs:
      archs: ${{ steps.plan.outputs.archs }}
      simulated-archs: ${{ steps.plan.outputs.simulated-archs }}
      platforms: ${{ steps.plan.outputs.platforms }}
    steps:
      - &check-out
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          fetch-depth: 0 # a dynamic version may come from the tags
      - &set-up-python
        uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: ${{ inputs.python }}
      - &install
        name: install
        # Triton comes last and alone, since it need not be the one that torch asks for.
        run: |
          : "${SOURCE:?Set the repository variable STRATA_KERNELS_URL to the address of the strata-kernels wheel}"
          xargs pip install "strata-kernels[build] @ $SOURCE" ${TORCH:+"torch==$TORCH"} <<< "$REQUIREMENTS"
          [ -z "$TRITON" ] || pip install --no-deps "triton==$TRITON"
      - id: plan
        name: list the archs
        run: |
          strata-build matrix --project . --json > "$RUNNER_TEMP/matrix.json"
          python - "$RUNNER_TEMP/matrix.json" >> "$GITHUB_OUTPUT" <<'EOF'
          import json, sys
          project = json.load(open(sys.argv[1]))
          print("archs=" + json.dumps(list(dict.fromkeys(cell["arch"] for cell in project["cells"]))))
          print("simulated-archs=" + json.dumps(project["simulated_archs"]))
          print("platforms=" + ",".join(sorted({each for cell in project["cells"] for each in cell["platforms"]})))
          print("is-recorded=" + json.dumps(project["is_recorded"]))
          EOF
      - if: steps.plan.outputs.is-recorded == 'true'
        run: strata-build record --check --no-gpu --arch all

  build:
    name: build ${{ matrix.arch }}
    needs: plan
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    defaults: *in-project
    strategy:
      fail-fast: false
      matrix:
        arch: ${{ fromJSON(needs.plan.outputs.archs) }}
    steps:
      - *check-out
      - *set-up-python
      - *install
      # A release takes nothing from a cache, which any earlier run may have written.
      - if: env.TAG == ''
        uses: actions/cache@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ~/.cache/strata-build/toolchains
          key: strata-toolchains-${{ matrix.arch }}-${{ env.SOURCE }}-${{ hashFiles('**/pyproject.toml', '**/strata.toml') }}
          restore-keys: strata-toolchains-${{ matrix.arch }}-
      - if: env.TAG == ''
        uses: actions/cache@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ~/.cache/strata-build/store
          key: strata-store-${{ matrix.arch }}-${{ github.sha }}
          restore-keys: strata-store-${{ matrix.arch }}-
      - run: |
          strata-build wheel . --arch "$ARCH" --out "$RUNNER_TEMP/dist"
          strata-build prune --max-size 300MB
        env:
          ARCH: ${{ matrix.arch }}
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: strata-arch-${{ matrix.arch }}
          path: ${{ runner.temp }}/dist/*_${{ matrix.arch }}_cu*.whl
          if-no-files-found: error

  verify:
    name: compare with plain Triton
    needs: build
    # A fork's code stays off your own runner.
    if: (inputs.gpu-runner || vars.GPU_RUNNER) != '' && !github.event.pull_request.head.repo.fork
    runs-on: ${{ inputs.gpu-runner || vars.GPU_RUNNER }}
    permissions:
      contents: read
    defaults: *in-project
    steps:
      - *check-out
      - *set-up-python
      - *install
      - &fetch-wheels
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: strata-arch-*
          merge-multiple: true
          path: ${{ inputs.project }}/dist
      - run: strata-build verify --arch all
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: strata-evidence-gpu
          path: ${{ inputs.project }}/dist/evidence

  simulate:
    name: compare on a simulated ${{ matrix.arch }}
    needs: [plan, build]
    if: >-
      inputs.simulate && needs.plan.outputs.simulated-archs != '[]'
      && ((inputs.gpu-runner || vars.GPU_RUNNER) == '' || github.event.pull_request.head.repo.fork)
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    defaults: *in-project
    strategy:
      fail-fast: false
      matrix:
        arch: ${{ fromJSON(needs.plan.outputs.simulated-archs) }}
    steps:
      - *check-out
      - *set-up-python
      - *install
      - *fetch-wheels
      - run: strata-build verify --simulate --arch "$ARCH"
        env:
          ARCH: ${{ matrix.arch }}
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: strata-evidence-${{ matrix.arch }}
          path: ${{ inputs.project }}/dist/evidence

  check:
    name: check the release
    needs: [plan, build, verify, simulate]
    if: ${{ !failure() && !cancelled() }}
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    defaults: *in-project
    steps:
      - *check-out
      - *set-up-python
      - *install
      - *fetch-wheels
      - if: needs.verify.result == 'success' || needs.simulate.result == 'success'
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: strata-evidence-*
          merge-multiple: true
          path: ${{ inputs.project }}/dist/evidence
      - name: gather the kernels, the runtime and the library
        run: |
          strata-build gather
          strata-build runtime --platform "$PLATFORMS" --out beside
          pip download --only-binary=:all: --no-deps --dest beside packaging pyelftools
          bash -ec "$BUILD_LIBRARY"
          strata-build check-set dist beside ${TAG:+--release "$TAG"} ${FOR_PYPI:+--for-pypi}
          strata-build report dist --summary "$GITHUB_STEP_SUMMARY"
        env:
          PLATFORMS: ${{ needs.plan.outputs.platforms }}
          BUILD_LIBRARY: ${{ inputs.build-library }}
          FOR_PYPI: ${{ inputs.pypi || '' }}
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: wheels
          path: ${{ inputs.project }}/dist/*.whl
      - if: env.TAG != ''
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          ref: gh-pages
          path: strata-pages
      - if: env.TAG != ''
        run: strata-build index dist beside --out "$GITHUB_WORKSPACE/strata-pages/simple"
      - if: env.TAG != ''
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: strata-index
          path: strata-pages/simple
          if-no-files-found: error

  # The jobs from here on run none of the project's code.
  publish-index:
    name: publish the static index
    needs: check
    if: ${{ !cancelled() && needs.check.result == 'success' && github.event_name == 'push' && github.ref_type == 'tag' }}
    runs-on: ubuntu-24.04
    permissions:
      contents: write # the gh-pages branch
      pages: write # asking for a build of that branch
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: strata-index
          path: simple
      - run: |
          gh auth setup-git
          git clone --depth 1 --branch gh-pages "$GITHUB_SERVER_URL/$GH_REPO" pages
          cp -r simple pages
          cd pages
          # Pages that were written before another release was published would not list that release.
          if ! diff <(cd ../simple && find . -name '*.whl' | sort) <(cd simple && find . -name '*.whl' | sort); then
            echo "Another release was published meanwhile. Run all the jobs again." && exit 1
          fi
          git add --force simple
          git -c user.name=release -c user.email=release@example.invalid commit --allow-empty --message "Kernels $TAG"
          git push
          # A push with this token may start no Pages build.
          gh api --method POST "repos/$GH_REPO/pages/builds"
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}

  publish-pypi:
    name: publish to PyPI
    needs: publish-index
    if: ${{ !cancelled() && needs.publish-index.result == 'success' && inputs.pypi }}
    runs-on: ubuntu-24.04
    environment: pypi
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: wheels
          path: dist
      # The main wheel pins the others, so it goes last.
      - run: pipx run twine upload --skip-existing dist/*_sm*_cu*.whl dist/*-any.whl # zizmor: ignore[use-trusted-publishing]
        env:
          TWINE_PASSWORD: ${{ secrets.pypi-token }}
