# For logs whose replies are short. A small model that is asked for more rambles on, and its revision is cut off.
revision: |-
  {{ observation }}

  Feedback on an earlier answer: {{ lesson }}
  Give the corrected answer in one sentence.
