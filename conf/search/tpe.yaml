kind: tpe
