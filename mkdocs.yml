site_name: sb3-ac-family
theme:
  font: false
  features: [navigation.sections, content.code.copy]
exclude_docs: "*.py*"
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/constructors.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_"]
markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Choosing a class:
      - ladder.md
      - algorithms/npg.md
      - algorithms/pathwise.md
      - algorithms/reinforce.md
      - algorithms/q-actor-critic.md
      - algorithms/td-lambda.md
      - algorithms/a3c.md
      - algorithms/tables.md
      - algorithms/mc-prediction.md
      - algorithms/mc-control.md
      - algorithms/mc-exploring-starts.md
      - algorithms/off-policy-mc-prediction.md
      - algorithms/off-policy-mc-control.md
  - Jobs:
      - not-learning.md
      - defaults.md
      - spaces.md
      - masks-and-memory.md
      - agents.md
      - imitation.md
      - logs.md
      - batched.md
      - distributed.md
      - saving.md
      - zoo.md
      - comparing.md
      - exact.md
  - Reference:
      - results.md
      - speed.md
      - limits.md
      - architecture.md
      - api.md
