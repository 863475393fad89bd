"""Where initial weights come from: files, the hub, or the model's own initialisation."""
