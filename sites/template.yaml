# A site file describes one cohort. Copy this one, keep what you need, and name it with data.sites=FILE.
# It holds no patient rows and no paths. Every section is optional.
format: 1

# Your table's headers, where they are not the usual ones.
# Roles: id, subject, family, session, study, site, path.
columns:
  site: hospital

# Canonical names, each with its other spellings. Case, accents, spaces and punctuation never matter.
# Once sites are listed, any other site in the table is an error.
sites:
  north: [Northern General, NGH]
  south: [St Mary's]
  east: []

# Spellings of other columns' values.
values:
  diagnosis:
    control: [HC, healthy]
    bipolar: [BD, bipolar disorder]

# Rows to leave out. The report lists them with the reason.
exclude:
  - column: qc
    values: [fail]
    reason: They failed visual quality control.

# Sites with names as alike as UM_1 and UM_2 are held out together. These are hospitals of their own.
separate: [north, south]

# A fixed fold for every site. Without it, eval.folds decides.
folds:
  north: 0
  south: 1
  east: 1
