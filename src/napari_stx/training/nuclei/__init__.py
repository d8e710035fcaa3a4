"""Training the network of nuclei."""
