site_name: Tilewright
site_description: PyTorch's operators, written once in Triton.
site_dir: build/site
watch: [src, README.md, CONTRIBUTING.md, CHANGELOG.md]

theme:
  name: readthedocs
  hljs_languages: [python, toml]

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true}

hooks: [scripts/command_reference.py]

plugins:
  - search
  - include-markdown
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            line_length: 100
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Guides:
      - guides/generation.md
      - guides/fine-tuning.md
      - guides/quantised.md
      - guides/vision.md
      - guides/start-up.md
      - guides/debugging.md
      - guides/kernels.md
      - guides/new-chip.md
  - API:
      - reference/api/switch.md
      - reference/api/models.md
      - reference/api/nn.md
      - reference/api/matmul.md
      - reference/api/moe.md
      - reference/api/kernels.md
      - reference/commands.md
  - Reference:
      - reference/patching.md
      - reference/generation.md
      - reference/training.md
      - reference/checkpoints.md
      - reference/model-types.md
      - reference/operators.md
      - reference/numerics.md
      - reference/targets.md
      - reference/environment.md
      - reference/files.md
  - Background:
      - benchmarks.md
      - reference/workloads.md
      - architecture.md
      - design.md
      - Changelog: changelog.md
  - Development:
      - Contributing: contributing.md
      - development/testing.md
      - development/extending.md
