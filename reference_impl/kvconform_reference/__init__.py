"""A correct offloading engine, small enough to read in one sitting.

`engine` joins `scheduler` and `planner`, which decide, to `worker` and `event_queue`, which copy.
`prefetch_ring` offloads weights and stands alone.
"""
