# BIOBD: 356 controls and 306 people with bipolar disorder, from eight sites.
# The paper does not list its five folds, so none are fixed here.
format: 1
sites: [creteil, galway, geneve, grenoble, mannheim, pittsburgh, sandiego, udine]
values:
  diagnosis:
    control: []
    bipolar: [bipolar disorder, psychotic bipolar disorder]
