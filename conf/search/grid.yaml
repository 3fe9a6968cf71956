kind: grid
