kind: plateau
