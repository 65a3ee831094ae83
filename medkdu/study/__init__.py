"""A study from recipe to report: plan, prior, pretrain, embed, evaluate."""
