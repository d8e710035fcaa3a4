"""Where in the cell do molecules lie?"""
