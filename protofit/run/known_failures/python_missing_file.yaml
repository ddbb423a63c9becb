cause: setup
evidence: hint
meaning: The script could not open or write a file.
patterns:
  - 'Error: \[(?:Errno|WinError) (?:2|3|13|28)\]'
advice:
  - Check the path, the folder where the script runs, the permissions and the free disk space.
