"""Which types of cell make up each bin or spot?"""
