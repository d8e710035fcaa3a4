"""Planting: copy molecules within the user's own images, decode again, and see what comes back.

`trials` does that in a sample of windows, with the `light` of real spots that `donors` cuts out.
`errors` and `detectability` turn the outcome into each call's quality and chance of being found, by
its looks and its `neighbours`. `detection` sums those up for each gene and over the tissue.
"""
