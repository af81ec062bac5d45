"""Outputs in, probabilities and actions out: the parameters, the program, and the rule.

The arithmetic takes one row (..., classes) or a block of rows alike. Where a function has a short
cut for real arrays, it is behind `type(x) is np.ndarray`; what follows it is the general form.
"""
