"""Training the network of spots."""
