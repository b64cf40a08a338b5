rules:
  # The tests run the workflows under act, which finds a reusable workflow only by its ./ path.
  self-repository:
    disable: true
