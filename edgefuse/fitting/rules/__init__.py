"""Each task's decision rule, and the validation of its `max_error` and `max_miss`.

`build.py` is the way in. A rule with limits goes on to `validation.py`, which uses the rest.
"""
