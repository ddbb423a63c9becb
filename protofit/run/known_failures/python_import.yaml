cause: setup
evidence: hint
meaning: A module or library is missing, or does not match the others.
patterns:
  - 'ImportError: (?!.{0,300}failed to map segment)'  # A limit on memory gives that.
  - 'ModuleNotFoundError: '
  - 'error while loading shared libraries'
  - 'Torch not compiled with CUDA enabled'
advice:
  - Install what the line names in the environment that you run, or add it to the search path.
