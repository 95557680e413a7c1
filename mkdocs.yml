site_name: strata-kernels
site_description: Triton and CUDA kernels, precompiled with no GPU and shipped as wheels for each GPU architecture
site_dir: site
use_directory_urls: false # so that site/index.html can be browsed without a server

theme:
  name: material
  font: false # the reader's own fonts, with no request to another host
  features: [content.code.copy, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

# The hook makes index.md from README.md, and pages from CHANGELOG.md and CONTRIBUTING.md.
hooks: [scripts/docs_hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]

nav:
  - Home: index.md
  - Tasks:
      - Tutorial: tutorial.md
      - library.md
      - installing.md
      - live.md
      - training.md
      - recording.md
      - widening.md
      - no-gpu.md
      - torch-compile.md
      - extensions.md
      - nvcc.md
      - platforms.md
      - verifying.md
      - simulator.md
      - scaling.md
      - releasing.md
      - audit.md
      - troubleshooting.md
      - contributing.md
  - Reference:
      - projects.md
      - runtime.md
      - ops.md
      - api.md
      - formats.md
      - faults.md
      - benchmarks.md
      - glossary.md
      - changelog.md
  - How it works:
      - building.md
      - lowerings.md
      - verification.md
      - development.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [matrix, kernels, buildtools]
          options:
            allow_inspection: false # the source is parsed and never imported, so nothing need be installed
            docstring_section_style: list
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
