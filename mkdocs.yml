site_name: grpo
site_dir: build/site
use_directory_urls: false  # so that the site also opens from disk
hooks: [.ci/site_links.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:  # the same anchors as a Git host gives
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            merge_init_into_class: true

nav:
  - Start:
      - Overview: index.md
      - Install: install.md
      - Tutorial: tutorial.md
      - Examples: examples.md
      - From TRL: from-trl.md
  - How-to guides:
      - Data and rewards:
          - data.md
          - prompts.md
          - images.md
          - rewards.md
          - judge.md
          - warm-start.md
      - Agents:
          - agents.md
          - environments.md
          - frameworks.md
      - Experiments:
          - trust.md
          - report.md
          - compare.md
          - trackers.md
          - branches.md
          - reward-hacking.md
          - own-method.md
          - own-loop.md
          - check.md
          - export.md
      - Scale:
          - models.md
          - gpu.md
          - vllm.md
          - distributed.md
  - Choosing settings: settings.md
  - Troubleshooting: troubleshooting.md
  - Reference:
      - train.md
      - built-in-rewards.md
      - metrics.md
      - runs.md
      - methods.md
      - core.md
      - api.md
  - Internals:
      - design.md
      - fast-path.md
      - speed.md
