site_name: medkdu
site_description: Pretrain image encoders with Kernel Decoupled Uniformity, and score them on unseen hospitals.
use_directory_urls: false # so that the site also opens from a folder
hooks: [scripts/site_hooks.py]

theme:
  name: material
  font: false # no page asks another host for anything
  features: [content.code.copy, navigation.sections, navigation.footer]

extra_css: [images/figures.css]

markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start: index.md
  - defaults.md
  - The method: method.md
  - Tutorials:
      - Raw heads to a result: tutorials/heads.md
      - Pretrain once, and reuse: tutorials/pretrain-once.md
      - X-rays with few labels: tutorials/few-labels.md
      - Validate at a new hospital: tutorials/new-hospital.md
      - Fine-tune in MONAI: tutorials/pytorch.md
      - A natural-image benchmark: tutorials/benchmark.md
  - Data:
      - data.md
      - archives.md
      - anatomy.md
      - pictures.md
      - checking.md
  - Training:
      - recipes.md
      - training.md
      - priors.md
      - encoders.md
      - augmentation.md
      - diagnose.md
      - hardware.md
      - cluster.md
      - extending.md
  - Scoring:
      - evaluation.md
      - intervals.md
      - choosing.md
      - clinical.md
      - robustness.md
      - compare.md
  - After a run:
      - report.md
      - models.md
      - calibrating.md
      - reuse.md
  - Measurements:
      - results.md
      - speed.md
      - paper.md
  - Reference:
      - reference/commands.md
      - reference/keys.md
      - reference/recipes.md
      - reference/python.md
      - formats.md
      - architecture.md
