cause: host_memory
framework: pytorch
meaning: The DataLoader's workers ran out of shared memory on the host.
patterns:
  - 'unable to allocate shared memory'
  - 'unable to (?:mmap|resize|open shared memory).{0,80}</torch_.{0,120}(?:No space left|Cannot allocate)'
  - 'open shared file mapping.{0,120}<1455>'
  - 'insufficient shared memory'
  - 'killed by signal: Bus error'
  - 'unable to write to file </torch_'
advice:
  - Give the container more shared memory (docker run --shm-size 8g), or set num_workers=0.
