"""Fix a repository through shell and edit tools, in a sandbox: SWE-Gym and SWE-bench records."""
