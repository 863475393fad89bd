"""One package for each axis that splits the model, with its plan and its application."""
