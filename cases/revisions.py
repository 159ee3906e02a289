"""The revision of the suite, which results and locks record.

Raise it with any change that can alter a verdict: a new case, clause or diagnosis, or another budget. Under a lock of
an earlier revision, a failure of a check that the lock does not hold is then pending, and not red.
"""

REVISION = 4
