# For short replies whose feedback says what was right. Asked for more, a small model rambles on until it is cut off.
revision: |-
  {{ observation }}

  Rewrite this feedback as the answer, in one sentence: {{ lesson }}
