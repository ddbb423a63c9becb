cause: host_memory
meaning: The program could not allocate host memory (RAM).
patterns:
  - 'error: \(-4(?::Insufficient memory)?\)'
  - 'OpenCV(?:\([\w.-]+\))? Error: Insufficient memory'
  - 'u != 0 in function .?create'
  - 'std::bad_alloc(?!: (?:CUDA|cuda|out_of_memory))'
  - 'St9bad_alloc'
  - ': bad allocation'
  - '(?:\b|_Array)MemoryError(?::|[\t\x20]*$)'
  - 'Cannot allocate memory'
  - 'Unable to allocate [\d.]+ \w+ for an array'
  - 'paging file is too small'
  - 'OpenBLAS.{0,80}?(?:[Aa]llocation (?:still )?failed|malloc failed)'
  - 'Insufficient memory.{0,9}Failed to allocate'
  - 'memory allocation failed for'
