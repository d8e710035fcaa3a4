"""Which cells are neighbours?

This package holds what all analyses share, and has a subpackage for each further question.
"""
