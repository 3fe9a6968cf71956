# Questions and answers from the chatterbot-corpus package, unless data.path names a file.
source: dialogue
inputs: [question]
input_kind: text
target: answer
target_kind: text
