# Zensical builds the manual from this file: make docs
site_name: medkdu
site_description: Pretrain image encoders with Kernel Decoupled Uniformity, and score them on unseen hospitals.
use_directory_urls: false # so that the site also opens from a folder
theme:
  font: false # no page asks another host for anything
  features: [content.code.copy, navigation.sections, navigation.footer]
extra_css: [images/figures.css]
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
validation:
  invalid_links: true
  invalid_link_anchors: true

nav:
  - Start: index.md
  - From the data to a report:
      - Bipolar disorder: bipolar.md
      - CheXpert: chexpert.md
      - Natural images: natural-images.md
      - Your own folder: own-folder.md
  - Change a study:
      - data.md
      - training.md
      - Compare and ask further: experiments.md
      - hardware.md
  - Use its results:
      - Read the report: report.md
      - models.md
      - encoders.md
      - extending.md
  - Background:
      - The method: method.md
      - results.md
      - "Appendix: the paper": paper.md
  - Reference:
      - reference/keys.md
      - reference/commands.md
      - reference/recipes.md
      - reference/python.md
      - formats.md
