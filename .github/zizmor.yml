rules:
  # The locked actionlint refuses `uses: $/...`.
  self-repository:
    disable: true
