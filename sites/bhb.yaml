# BHB: healthy adults pooled from many studies, for pretraining. It is never split by site,
# so its sites are not listed.
format: 1
exclude:
  - column: study
    values: [BIOBD]
    reason: One version of BHB contains BIOBD's controls, on whom the encoder is scored.
