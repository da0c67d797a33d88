# Known failures: each passes CI for as long as its case fails in the same way.
format: 1
failures:
- subject: reference:wrapping-ring
  rule: slot-ownership
  case: ring_cases/baseline/slot-ownership-206577.yaml
  where: kvconform_reference/prefetch_ring.py:refill
