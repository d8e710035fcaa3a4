"""The layers in the viewer, kept in step with the session."""
