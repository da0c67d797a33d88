# Known failures: each passes CI for as long as its case fails in the same way.
format: 1
failures:
- subject: planted:subject
  vllm: ==0.35.*
  rule: no-crash-on-legal-input
  case: kvconform_cases/baseline/no-crash-on-legal-input-834f19.yaml
  where: planted.py:_remove
  detail: 'KeyError at: raise KeyError("job")'
