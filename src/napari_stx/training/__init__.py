"""How the shipped models are made, and taught a user's tissue. This needs the train extra."""
