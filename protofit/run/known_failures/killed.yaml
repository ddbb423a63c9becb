cause: host_memory
evidence: hint
meaning: >-
  The process was killed from outside. Most often the system did it because host memory (RAM) ran
  out. It may also be a job's limit, or a user's kill -9.
patterns:
  - '(?:task failed with|ERROR:) error code (?:-9|137)(?!\d)'
  - 'exited on signal 9 \(Killed'
  - 'Killed(?<![A-Za-z]\x20Killed)(?<![A-Za-z:=]Killed)(?<![a-z][:=]\x20Killed)(?:: 9)?[\t\x20]*$'
  - '\.[ch]pp:\d+\].{0,200}Killed[\t\x20]*$'
  - 'Killed\x20+(?:\(\w+\)\x20)?[\w.-]+@[\w.-]+:'  # The line break is lost, and the prompt follows.
  - '\dZ Killed[\t\x20]*$'
  - '(?:line \d+:|\[\d+\][+-]?) \d* Killed\b'
  - '(?:zsh:|\[\d+\] \+? \d+) killed\b'
  # The shell's word in Japanese and Chinese.
  - '(?:^|[\d+]\x20+)強制終了(?:[\t\x20]*$|\x20\x20)'
  - '\udc8b\udcad\udc90\udca7\udc8fI\udc97\udcb9(?:[\t\x20]*$|\x20\x20)'  # Shift-JIS.
  - '(?:^|[\d+]\x20+)已杀死(?:[\t\x20]*$|\x20\x20)'
  - 'killed by signal: Killed'
  - '(?:Signal 9 \(|died with <Signals\.|terminated with signal |signal 9: )SIGKILL'
  - '[Ee]xit(?:ed with)? (?:code|status) :? (?:137|-9)\b'
advice:
  - >-
    To find out whether it was RAM, look for "Out of memory" at that time in `dmesg -T`, or in the
    report of the scheduler or container.
