cause: ambiguous
evidence: hint
meaning: >-
  The program asked for an array of an impossible size. Either a size grew too large for its
  integer, or the data or the build is broken.
patterns:
  - 'std::(?:length_error|bad_array_new_length)'
advice:
  - >-
    To find out, try once at batch size 1. If that fails too, make the database again, and check
    that the libraries are those that the program was built with.
