# A study without images: a linear model on a table's measures, such as FreeSurfer's, with each site left out in turn.
#   medkdu run table data.table=DATA/abide.tsv eval.targets=autism --out runs/table
format: 1
modality: table
seed: 0

data: { table: null }

eval:
  features: "*" # every column of numbers that is no id, counter, target or covariate
  with_covariates: true
