site_name: streamtap
site_description: Record exactly which tokens an LLM server sampled, and train on them exactly once.
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # so that the pages load nothing from elsewhere
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_", "!^test_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - index.md
      - tutorial.md
      - glossary.md
  - Record:
      - live.md
      - steering.md
      - gateway.md
      - agents.md
      - troubles.md
      - recipes.md
      - proxies.md
      - prefix.md
      - replay.md
      - engines.md
  - Train:
      - episodes.md
      - rollouts.md
      - links.md
      - training.md
      - async.md
      - verify.md
      - messages.md
      - show.md
      - ledger.md
      - ledger-operations.md
  - Extend:
      - extending.md
      - testing.md
  - Look up:
      - record.md
      - ledger-format.md
      - findings.md
      - limits.md
      - reference.md
      - compatibility.md
  - The project:
      - architecture.md
      - proof.md
      - performance.md
      - contributing.md
