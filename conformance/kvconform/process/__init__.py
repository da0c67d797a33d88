"""Runs subjects in a supervised child process.

The simulator patches torch for a whole process, a process holds one vLLM release, and a subject
may hang or die. So the command line and pytest never import a subject themselves.
"""
