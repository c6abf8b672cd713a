site_name: aiopool
docs_dir: ../docs
site_dir: ../site
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            unwrap_annotated: true
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
nav:
  - index.md
  - tutorial.md
  - Guides: [calls.md, arrays.md, processes.md, failure.md, fastapi.md, operations.md, clusters.md, choosing.md, migrating.md]
  - Further: [advanced.md, performance.md, benchmarks.md, architecture.md]
  - reference.md
