"""Numerical routines that several stages share. None knows of a method, a file or a project."""
