cause: model
evidence: generic
meaning: The program stopped with a C++ exception that protofit does not know.
patterns:
  - 'what\(\):'
  - 'terminate called after throwing(?![\s\S]{0,200}(?:what\(\):|error_already_set))'
  - 'terminating (?:with|due to) uncaught exception(?!.{0,80}error_already_set)'
advice:
  - The stack trace below that line shows where it happened.
