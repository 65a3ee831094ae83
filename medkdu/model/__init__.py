"""The saved model: what model.json says, its encoder, its probes, and whom it has seen."""
