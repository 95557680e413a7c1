name: Set up
description: Installs Python and nox. The sessions install the rest, compilers included.
runs:
  using: composite
  steps:
    - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
      with:
        python-version: "3.11"
    - run: python -m pip install nox==2026.10.20
      shell: bash
