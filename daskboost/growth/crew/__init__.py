"""Data-parallel growth for rows that are all in this process's memory.

There a step can take microseconds, less than it costs Python to describe it and wake a thread. So the threads stay
in one kernel for a whole round. The trees are the same as by any other way.
"""
