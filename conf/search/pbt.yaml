kind: pbt
