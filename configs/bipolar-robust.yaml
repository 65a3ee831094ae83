# Bipolar disorder against controls, with what helped on IXI. It has not been run on real BHB or BIOBD.
#   medkdu run bipolar-robust data.root=BIOBD pretrain_data.root=BHB --out runs/robust
extends: ixi-best

data: { sites: auto }

image: # Grey-matter maps have no shading or contrast to take out, and their values are the signal.
  centre: [0, -18, 18]
  flatten_mm: null
  normalise: zscore

prior: { supervised: false } # age and sex are no targets here
train: { batch_size: 64 }

eval:
  targets:
    - { column: diagnosis, kind: binary }
  folds: 5
