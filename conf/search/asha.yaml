kind: asha
