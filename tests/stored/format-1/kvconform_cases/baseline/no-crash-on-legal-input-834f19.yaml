format: 1
title: 'the subject raised KeyError: ''job'''
subject: planted:subject
suite: lifecycle
setup: {chunk_limit: 8, priority: true}
actions:
- submit: {request: A, tokens: 1}
